"""One instance of each recipe, by name."""

import octavo.pytorch as te
from octavo import recipe as recipes

RECIPES = {
    "plain": None,
    "current": recipes.Float8CurrentScaling(),
    "delayed": recipes.DelayedScaling(amax_history_len=4),
    "row": recipes.Float8RowScaling(),
    "block": recipes.Float8BlockScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(),
    "override": recipes.MXFP8BlockScaling(backward_override="dequantized"),
    "custom": recipes.CustomRecipe(lambda role: te.Float8RowQuantizer()),
    "fp8_dpa": recipes.DelayedScaling(amax_history_len=4, fp8_dpa=True),
}
