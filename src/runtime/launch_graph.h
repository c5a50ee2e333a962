// Makes a list of launches as one CUDA graph, which takes the host a fifth of the time.
//
// A graph is only a cheaper way to make the very launches that it is given: every step of the pass has run on the host
// as usual, and each node whose grid or arguments differ from last time's is set anew. Graphs are built node by node,
// since a stream capture would make other threads' synchronizations fail. They hold only Octavo's kernels, which are
// never unloaded, and no node that knows of an allocation or a library's handle.
//
// About one build in forty waits for the device while the driver takes more memory, as the loading of a kernel may.
#pragma once

#include <vector_types.h>

#include "runtime/launches.h"

namespace octavo {

inline dim3 as_dim3(const std::array<unsigned, 3>& sizes) { return {sizes[0], sizes[1], sizes[2]}; }

// False if it has done nothing, as for a list of kernels that has not come often. The stream must not be capturing, and
// its device must be current.
bool launch_as_graph(Launches& launches, CUstream_st* stream);

}  // namespace octavo
