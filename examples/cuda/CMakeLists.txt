cmake_minimum_required(VERSION 3.20)
project(octavo_cuda_example LANGUAGES CXX CUDA)

find_package(octavo 0.1 REQUIRED)
add_executable(layer layer.cu)
target_compile_features(layer PRIVATE cuda_std_17)
target_link_libraries(layer PRIVATE octavo::octavo)
