// A step may be done on the side by an earlier one, the *carrier*, whose kernel has threads and bandwidth to spare.
//
// Both say so when they are recorded. Once it is known which steps run and what they write, the builder pairs them.
#pragma once

#include "plan/recording.h"

namespace octavo {

// Moves what steps of one pass it can into carriers, each of which takes one.
void hand_out_side_jobs(std::vector<Recording>& recordings);

}  // namespace octavo
