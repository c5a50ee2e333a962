// Runs the cuDNN graphs that choose_cudnn_attention() built.
#pragma once

#include "kernels/attention.h"

namespace octavo {

void run_cudnn(Cuda cuda, const AttentionArgs& args);
void run_cudnn(Cuda cuda, const AttentionBackwardArgs& args);

}  // namespace octavo
