// A step as it is recorded, with the buffers that it uses.
#pragma once

#include <optional>
#include <span>

#include "plan/plan.h"

namespace octavo {

enum class Access : uint8_t {
  kRead,
  kWrite,   // the step runs if something reads this
  kOffer,   // likewise, but the kernel gets a null pointer if nothing does
  kUpdate,  // written whenever the step runs, and no reason to run it
};

struct Use {
  size_t field;
  int buffer;
  int64_t offset;  // in bytes
  Access access;
};

// What a carrier would do in place of a step: see side_jobs.h. It is taken only if it can write all that the step does.
struct SideJob {
  std::vector<std::byte> arguments;
  std::vector<Use> uses;
  int64_t size;
};

struct Carrier {
  size_t field;      // where its arguments hold those of a job
  int64_t capacity;  // the largest size that ends before its own work does
  std::function<Step::Launch(std::span<const std::byte>)> launch_with;
};

struct Recording {
  Step step;
  std::vector<Use> uses;
  std::optional<SideJob> side_job;
  std::optional<Carrier> carrier;
};

}  // namespace octavo
