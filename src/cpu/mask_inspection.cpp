#include "contracts/mask_inspection.h"

#include "cpu/items.h"
#include "runtime/error.h"

namespace octavo {

void run(Cpu /*cpu*/, const InspectMaskArgs& args) {
  for_each_item(args.items(), [&](int64_t item) { args.summaries[item] = args.summarize(item, 0, 1); });
  uint32_t traits = 0;
  for (int64_t item = 0; item < args.items(); ++item) traits |= args.traits_of(item, args.summaries[item]);
  for (int64_t b = 0; b < args.sequences; ++b) {
    require(!args.outgrows_mask(b), "attention_mask must cover the ", args.query_spans[b].length, " queries and ",
            args.key_spans[b].length, " keys of sequence ", b, ", got ", args.mask.rows, " by ", args.mask.columns);
  }
  const MaskFault fault = args.rule.fault(traits);
  require(
      fault != MaskFault::kTrueKeeps,
      "attention_mask must be True where a key is hidden, got one that looks True where keys are kept, as the masks "
      "of Hugging Face and of scaled_dot_product_attention are. Pass ~attention_mask. If it is meant as it is, "
      "pass a bias that is -inf where it is True",
      args.rule.extra ? "; for padding on the left the mask type arbitrary does too" : "");
  require(fault != MaskFault::kNotApplicable, "attention_mask must ", args.rule.causal ? "be causal or " : "",
          "hide nothing, since one of ", args.mask.rows, " by ", args.mask.columns,
          " cannot be matched with the tokens of this call: they are packed, or spread by context parallelism. "
          "Separate sequences by cu_seqlens_q in the layout thd instead");
}

}  // namespace octavo
