# Installs the C library from BUILD, moves it, and builds and runs the examples of SOURCE against that copy.

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

set(work ${BUILD}/installed)
set(prefix ${work}/moved)
file(REMOVE_RECURSE ${work})
run(${CMAKE_COMMAND} --install ${BUILD} --component library --prefix ${work}/first)
file(RENAME ${work}/first ${prefix})

run(${CMAKE_COMMAND} -S ${SOURCE}/examples/cpp -B ${work}/cpp -G ${GENERATOR} -DCMAKE_MAKE_PROGRAM=${MAKE}
    -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CXX} "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror")
run(${CMAKE_COMMAND} --build ${work}/cpp)
run(${work}/cpp/linear)

# The CUDA example is built wherever the library has CUDA, and run where there is a GPU.
if(NVCC)
  run(${CMAKE_COMMAND} -S ${SOURCE}/examples/cuda -B ${work}/cuda -G ${GENERATOR} -DCMAKE_MAKE_PROGRAM=${MAKE}
      -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CXX} -DCMAKE_CUDA_COMPILER=${NVCC}
      -DCMAKE_CUDA_HOST_COMPILER=${CXX})
  run(${CMAKE_COMMAND} --build ${work}/cuda)
  execute_process(COMMAND nvidia-smi --list-gpus RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET)
  if(no_gpu EQUAL 0)
    run(${work}/cuda/layer)
  endif()
endif()

find_program(pkg_config NAMES pkg-config pkgconf REQUIRED)
set(ENV{PKG_CONFIG_PATH} ${prefix}/${LIBDIR}/pkgconfig)
execute_process(COMMAND ${pkg_config} --cflags --libs octavo OUTPUT_VARIABLE flags COMMAND_ERROR_IS_FATAL ANY)
separate_arguments(flags UNIX_COMMAND "${flags}")
run(${CC} -std=c11 -Wall -Wextra -Werror -pedantic ${SOURCE}/examples/c/linear.c -o ${work}/linear ${flags} -lm
    -Wl,-rpath,${prefix}/${LIBDIR})
run(${work}/linear)
