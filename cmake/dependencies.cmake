# Third-party headers. They come from the Python packages that pyproject.toml names, or else from the system.

find_package(Threads REQUIRED)
if(OCTAVO_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
else()
  find_package(Python COMPONENTS Interpreter)
endif()

# The packages are found by their files: importing one could load its native libraries.
set(python_paths "")
if(Python_Interpreter_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
                  OUTPUT_VARIABLE python_paths COMMAND_ERROR_IS_FATAL ANY)
endif()

function(octavo_find_header variable header package folder)
  if(NOT EXISTS "${${variable}}/${header}")
    unset(${variable} CACHE)  # it was in an isolated build environment, which is gone
  endif()
  list(TRANSFORM python_paths APPEND /${folder} OUTPUT_VARIABLE hints)
  find_path(${variable} ${header} HINTS ${hints} ${ARGN} NO_CMAKE_FIND_ROOT_PATH)
  if(NOT ${variable})
    message(FATAL_ERROR "${header} was not found. Run `pip install ${package}`, or set ${variable} to its folder.")
  endif()
endfunction()

octavo_find_header(OCTAVO_DLPACK_INCLUDE_DIR dlpack/dlpack.h apache-tvm-ffi tvm_ffi/include)
file(STRINGS ${OCTAVO_DLPACK_INCLUDE_DIR}/dlpack/dlpack.h recent_dlpack REGEX DLPackExchangeAPI LIMIT_COUNT 1)
if(NOT recent_dlpack)
  set(old ${OCTAVO_DLPACK_INCLUDE_DIR})
  unset(OCTAVO_DLPACK_INCLUDE_DIR CACHE)
  message(FATAL_ERROR "The DLPack in ${old} is older than 1.2. Run `pip install apache-tvm-ffi`, or set "
                      "OCTAVO_DLPACK_INCLUDE_DIR to a newer one.")
endif()

if(OCTAVO_CUDA)
  octavo_find_header(OCTAVO_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h nvidia-cudnn-frontend==1.23.0 include)
  octavo_find_header(OCTAVO_CUDNN_INCLUDE_DIR cudnn.h nvidia-cudnn-cu${cuda_major} nvidia/cudnn/include
                     ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()
