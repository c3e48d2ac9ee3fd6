cmake_minimum_required(VERSION 3.18)
project(rfmatch VERSION 0.2.0 LANGUAGES CXX)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

option(RFMATCH_WITH_ONNXRUNTIME "Run convolutional networks, FP32, FP16 and GPUs on ONNX Runtime" ON)
option(RFMATCH_INSTALL_ONNXRUNTIME "Install a private copy of the ONNX Runtime library" OFF)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release)
endif()

find_package(nlohmann_json 3.6 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
include(cmake/CompileKernels.cmake)

# It is shared, so that a program that uses it needs the headers of none of its dependencies.
file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/onnx_network.cpp$")
add_library(rfmatch SHARED ${sources} ${RFMATCH_KERNEL_OBJECTS})
add_library(rfmatch::rfmatch ALIAS rfmatch)
target_compile_features(rfmatch PUBLIC cxx_std_17)
target_include_directories(rfmatch
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
    PRIVATE src ${RFMATCH_GENERATED_DIRECTORY})
target_link_libraries(rfmatch PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto Threads::Threads ZLIB::ZLIB)
target_precompile_headers(rfmatch PRIVATE <filesystem> <fstream> <list> <mutex> <random> <set> <nlohmann/json.hpp>)
target_link_options(rfmatch PRIVATE LINKER:-z,nodelete) # dlclose must not unmap the code of a blocked worker thread

if(RFMATCH_WITH_ONNXRUNTIME)
    # ONNX Runtime's own CMake package names the wrong include directory in some builds, and is missing from others.
    find_library(ONNXRUNTIME_LIBRARY onnxruntime)
    find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session)
    if(NOT ONNXRUNTIME_LIBRARY OR NOT ONNXRUNTIME_INCLUDE)
        message(FATAL_ERROR "ONNX Runtime was not found: add it to CMAKE_PREFIX_PATH, or set RFMATCH_WITH_ONNXRUNTIME=OFF")
    endif()
    set(onnxruntime_path ${ONNXRUNTIME_LIBRARY})
    get_filename_component(onnxruntime_directory ${ONNXRUNTIME_LIBRARY} DIRECTORY)
    if(RFMATCH_INSTALL_ONNXRUNTIME)
        get_filename_component(onnxruntime_file ${ONNXRUNTIME_LIBRARY} REALPATH)
        install(FILES ${onnxruntime_file} DESTINATION ${CMAKE_INSTALL_LIBDIR}/rfmatch RENAME libonnxruntime.so)
        set(onnxruntime_path rfmatch/libonnxruntime.so) # relative to librfmatch.so
    elseif(EXISTS ${onnxruntime_directory}/libstdc++.so)
        # A conda build of ONNX Runtime needs its environment's C++ library, which every program must then load first.
        target_link_libraries(rfmatch PUBLIC ${onnxruntime_directory}/libstdc++.so)
        set_target_properties(rfmatch PROPERTIES INSTALL_RPATH ${onnxruntime_directory})
        set(extra_rpath ${onnxruntime_directory})
    endif()
    target_sources(rfmatch PRIVATE src/onnx_network.cpp)
    target_compile_definitions(rfmatch PRIVATE RFMATCH_ONNXRUNTIME_PATH="${onnxruntime_path}")
    target_include_directories(rfmatch SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
    target_link_libraries(rfmatch PRIVATE ${CMAKE_DL_LIBS})
endif()

add_executable(rfmatch-bench bench/bench.cpp)
target_include_directories(rfmatch-bench PRIVATE src)
target_link_libraries(rfmatch-bench PRIVATE rfmatch)
set_target_properties(rfmatch-bench PROPERTIES INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR};${extra_rpath}")
foreach(target rfmatch rfmatch-bench)
    target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=off) # round as NumPy does on every target
endforeach()

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/rfmatch)
set(MODELS ${CMAKE_INSTALL_DATADIR}/rfmatch/models)
configure_package_config_file(cmake/rfmatchConfig.cmake.in rfmatchConfig.cmake
    INSTALL_DESTINATION ${package_directory} PATH_VARS MODELS)
write_basic_package_version_file(rfmatchConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS rfmatch EXPORT rfmatchTargets)
install(TARGETS rfmatch-bench)
install(EXPORT rfmatchTargets NAMESPACE rfmatch:: DESTINATION ${package_directory})
install(FILES ${PROJECT_BINARY_DIR}/rfmatchConfig.cmake ${PROJECT_BINARY_DIR}/rfmatchConfigVersion.cmake
    DESTINATION ${package_directory})
install(DIRECTORY include/ TYPE INCLUDE)
install(DIRECTORY ../runtime/models/ DESTINATION ${MODELS})
