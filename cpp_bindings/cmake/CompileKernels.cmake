# Compiles the CPU core for every target of CMAKE_SYSTEM_PROCESSOR. It needs a Python with Numba.
# Sets RFMATCH_KERNEL_OBJECTS, and RFMATCH_GENERATED_DIRECTORY, which contains core.hpp and matching_defaults.hpp.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
get_filename_component(runtime_directory ${CMAKE_CURRENT_LIST_DIR}/../../runtime ABSOLUTE)
set(RFMATCH_GENERATED_DIRECTORY ${PROJECT_BINARY_DIR}/generated)
set(staging_directory ${PROJECT_BINARY_DIR}/staging)

file(GLOB_RECURSE python_sources CONFIGURE_DEPENDS ${runtime_directory}/backends/cpu/*.py ${runtime_directory}/core/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${python_sources})

message(STATUS "Compiling the CPU core for ${CMAKE_SYSTEM_PROCESSOR}")
file(REMOVE_RECURSE ${staging_directory})
execute_process(
    COMMAND ${Python3_EXECUTABLE} ${runtime_directory}/backends/cpu/compiler --architecture ${CMAKE_SYSTEM_PROCESSOR}
        --output-directory ${staging_directory} --header ${staging_directory}/core.hpp
    RESULT_VARIABLE compiler_status)
execute_process(
    COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/write_matching_defaults.py
        ${staging_directory}/matching_defaults.hpp
    RESULT_VARIABLE defaults_status)
if(compiler_status OR defaults_status)
    message(FATAL_ERROR "Cannot compile the CPU core: ${Python3_EXECUTABLE} needs the numba of pyproject.toml")
endif()

# configure_file keeps the timestamp of an unchanged header, so that nothing is recompiled.
foreach(header core.hpp matching_defaults.hpp)
    configure_file(${staging_directory}/${header} ${RFMATCH_GENERATED_DIRECTORY}/${header} COPYONLY)
endforeach()
file(GLOB_RECURSE RFMATCH_KERNEL_OBJECTS ${staging_directory}/*.o)
