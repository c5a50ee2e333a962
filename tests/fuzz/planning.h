// Plans a generated request through the C API. A status that blames Octavo instead of the request ends the process.
#pragma once

#include <memory>

#include "requests.h"

namespace octavo::fuzz {

using Plan = std::unique_ptr<octavo_plan, decltype(&octavo_plan_destroy)>;

// The request that a finding prints.
Request& current();
void print_request();
void expect(bool condition, const char* what);
bool succeeded(octavo_status status);

// The part of `message` between two others, or "".
std::string between(const std::string& message, const std::string& before, const std::string& after);

// It does what errors ask for, so that the generator need not know which options go together. Null if that fails.
Plan plan_with_repairs(Request& request, DLDevice device);
std::vector<octavo_port> ports_of(const Plan& plan, int32_t pass);

// The bytes that a tensor spans in memory.
double span_of(const DLTensor& tensor);
// Of all these tensors, each counted as at least a dense one.
double bytes_of(const std::vector<octavo_port>& ports);

}  // namespace octavo::fuzz
