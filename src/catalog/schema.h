// What each op and each kind of block takes and gives, as the C API reports it. The Python suite holds every plan that
// it makes to these lists.
#pragma once

#include <octavo/octavo.h>

#include <string>
#include <vector>

namespace octavo {

// See octavo_field.
struct Field {
  std::string name;
  octavo_field_kind kind;
  bool required;
  const char *values, *fallback, *summary;
};

struct Schema {
  const char *name, *summary;
  bool is_block;
  std::vector<Field> fields;
};

const std::vector<Schema>& schemas();

}  // namespace octavo
