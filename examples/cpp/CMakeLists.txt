cmake_minimum_required(VERSION 3.20)
project(octavo_example LANGUAGES CXX)

find_package(octavo 0.1 REQUIRED)
add_executable(linear linear.cpp)
target_compile_features(linear PRIVATE cxx_std_17)
target_link_libraries(linear PRIVATE octavo::octavo)
