"""The families of Hugging Face Transformers whose decoder layers are fused, each told by how it differs from Llama."""

from typing import Literal, NamedTuple


class Half(NamedTuple):
    """The modules around attention or the MLP, by attribute: x + dropout(norm_after(body(norm_before(x))))."""

    norm_before: str | None = None
    norm_after: str | None = None
    dropout: str | None = None


class Mixture(NamedTuple):
    """The block with experts that some or all layers have as their `mlp`."""

    block: str  # the suffix of its class's name, like the next
    router_class: str = "TopKRouter"
    router: str = "gate"  # the attribute, like `shared`
    # "softmax" is over all experts, unless the router's `norm_topk_prob` says otherwise.
    routing: Literal["softmax", "softmax of the chosen", "grouped sigmoid"] = "softmax of the chosen"
    router_bias: bool = False
    shared: str | None = None
    jitter: bool = False  # in training it multiplies its input by noise of the size `jitter_noise`
    gives_probs: bool = False  # it returns them after its result


class Family(NamedTuple):
    folder: str  # in `transformers.models`
    prefix: str  # of its classes' names
    renamed: tuple[tuple[str, str], ...] = ()  # the usual suffix and the whole name, of classes named otherwise

    attention: Half = Half("input_layernorm")
    mlp: Half = Half("post_attention_layernorm")
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    qk_norm: Literal["each head", "across heads"] | None = None  # `q_norm` and `k_norm`, before the rotation
    qk_norm_switch: str | None = None  # the attention's attribute that says whether it has those
    latent: bool = False  # its attention is DeepSeek's, which the fields above do not describe
    mixture: Mixture | None = None
    zero_centered_gamma: bool = False  # its norms multiply by 1 + weight
    scaled_embedding: str | None = None  # the class that scales embeddings, which earlier releases did in the stack

    windows: Literal["every layer", "by layer type"] | None = None  # where `config.sliding_window` holds
    softcap: str | None = None  # the attention's attribute that holds the cap of its scores
    sinks: bool = False  # the attention's parameter of that name joins each softmax
    finds_packing: bool = True  # the masks of every release part sequences where the position ids restart
    caps_logits: bool = False  # by `config.final_logit_softcapping`

    partial_rope: bool = False  # the cosines may be narrower than a head
    rope_interleaved: bool = False
    rope_function: str = "rotate_half"  # what `apply_rotary_pos_emb` calls
    halved_angles: bool = False  # the cosines are not repeated for the second half of a head
    rope_switch: str | None = None  # the attention's attribute that says whether it turns its heads
    rope_by_layer_type: bool = False
    # The attribute of its configuration with the length past which `generate` computes a sequence's cache anew.
    restart_length: str | None = None
    position_planes: int = 0  # to how many planes it repeats plain position ids, if it takes multimodal ones

    @property
    def home(self) -> str:
        return f"transformers.models.{self.folder}.modeling_{self.folder}"

    @property
    def rope_functions(self) -> list[str]:
        """Those that its attention looks up besides `apply_rotary_pos_emb`."""
        return [self.rope_function, *["apply_rotary_pos_emb_interleave"] * self.latent]

    def class_name(self, suffix: str) -> str:
        return dict(self.renamed).get(suffix, self.prefix + suffix)


_GEMMA2 = Family(
    "gemma2",
    "Gemma2",
    attention=Half("input_layernorm", "post_attention_layernorm"),
    mlp=Half("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    zero_centered_gamma=True,
    scaled_embedding="Gemma2TextScaledWordEmbedding",
    windows="by layer type",
    softcap="attn_logit_softcapping",
    caps_logits=True,
)

_GROUPED = Mixture("MoE", "TopkRouter", routing="grouped sigmoid", shared="shared_experts")

FAMILIES = (
    Family("llama", "Llama"),
    Family("mistral", "Mistral", windows="every layer"),
    Family("qwen2", "Qwen2", windows="by layer type"),
    Family("qwen3", "Qwen3", qk_norm="each head", windows="by layer type"),
    Family("smollm3", "SmolLM3", windows="by layer type", rope_switch="use_rope"),
    _GEMMA2,
    _GEMMA2._replace(
        folder="gemma3",
        prefix="Gemma3",
        renamed=(("Model", "Gemma3TextModel"),),
        qk_norm="each head",
        scaled_embedding="Gemma3TextScaledWordEmbedding",
        softcap=None,
        rope_by_layer_type=True,
    ),
    Family(
        "phi3",
        "Phi3",
        attention=Half("input_layernorm", dropout="resid_attn_dropout"),
        mlp=Half("post_attention_layernorm", dropout="resid_mlp_dropout"),
        qkv=("qkv_proj",),
        gate_up=("gate_up_proj",),
        activation="activation_fn",
        windows="every layer",
        partial_rope=True,
        restart_length="original_max_position_embeddings",
    ),
    Family(
        "olmo2",
        "Olmo2",
        attention=Half(norm_after="post_attention_layernorm"),
        mlp=Half(norm_after="post_feedforward_layernorm"),
        qk_norm="across heads",
    ),
    Family(
        "glm4",
        "Glm4",
        attention=Half("input_layernorm", "post_self_attn_layernorm"),
        mlp=Half("post_attention_layernorm", "post_mlp_layernorm"),
        gate_up=("gate_up_proj",),
        activation="activation_fn",
        partial_rope=True,
        rope_interleaved=True,
    ),
    *(
        Family(
            folder,
            prefix,
            renamed=(("MLP", "Qwen2MLP"), ("Model", f"{prefix}TextModel")),
            windows="by layer type",
            position_planes=3,
        )
        for folder, prefix in [("qwen2_vl", "Qwen2VL"), ("qwen2_5_vl", "Qwen2_5_VL")]
    ),
    Family("qwen3_vl", "Qwen3VLText", qk_norm="each head", position_planes=4),
    Family("mixtral", "Mixtral", windows="every layer", mixture=Mixture("SparseMoeBlock", jitter=True)),
    Family(
        "qwen3_moe",
        "Qwen3Moe",
        qk_norm="each head",
        windows="every layer",
        mixture=Mixture("SparseMoeBlock", routing="softmax"),
    ),
    Family(
        "glm4_moe", "Glm4Moe", qk_norm="each head", qk_norm_switch="use_qk_norm", partial_rope=True, mixture=_GROUPED
    ),
    Family("deepseek_v3", "DeepseekV3", latent=True, mixture=_GROUPED),
    Family(
        "gpt_oss",
        "GptOss",
        windows="by layer type",
        sinks=True,
        finds_packing=False,
        rope_function="_apply_rotary_emb",
        halved_angles=True,
        mixture=Mixture("MLP", router="router", router_bias=True, gives_probs=True),
    ),
)

# The folders and prefixes of the models that hand a text without images to their `language_model` as it is.
MULTIMODAL = (
    ("llava", "Llava"),
    ("gemma3", "Gemma3"),
    ("qwen2_vl", "Qwen2VL"),
    ("qwen2_5_vl", "Qwen2_5_VL"),
    ("qwen3_vl", "Qwen3VL"),
)

# Of these only the norms are known.
IN_PART = (Family("qwen2_moe", "Qwen2Moe"),)
