// The text that describes a layer, and the table of all kinds of block.
//
//   blocks := block ("," block)*
//   block  := kind [":" name] ["(" [blocks] ("|" [blocks])* ")"]
//
// An MLP with its residual is residual(norm:fc1,linear:fc1,activation,linear:fc2).
#pragma once

#include <string_view>

#include "blocks/block.h"

namespace octavo {

Descriptions parse_blocks(std::string_view text);
std::unique_ptr<Block> make_block(Call& call, const Description& description, const Shape& input_shape);

}  // namespace octavo
