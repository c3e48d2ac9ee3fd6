# A separate project, which finds the installed package as a user's does. tests/cpp_bindings builds and runs it.
cmake_minimum_required(VERSION 3.18)
project(rfmatch_tests LANGUAGES CXX)

find_package(rfmatch REQUIRED)
find_package(OpenCV REQUIRED COMPONENTS core imgcodecs)
find_package(Threads REQUIRED)
add_subdirectory(../example example)

foreach(program driver api_test)
    add_executable(${program} ${program}.cpp)
    target_link_libraries(${program} PRIVATE rfmatch::rfmatch opencv_core opencv_imgcodecs Threads::Threads)
endforeach()
