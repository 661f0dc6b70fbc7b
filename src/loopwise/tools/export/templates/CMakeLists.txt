# $stamp. A new export replaces this file.
#
# To build and check the example:  cmake -B build && cmake --build build && build/example
# In your own project:             add_subdirectory(THIS_FOLDER)
#                                  target_link_libraries(YOURS PRIVATE loopwise::$prefix)
cmake_minimum_required(VERSION 3.16)
project(loopwise_$prefix LANGUAGES C)

# Xcode makes no library out of objects alone.
file(GENERATE OUTPUT empty.c CONTENT "typedef int ${prefix}_empty;\n")
set_source_files_properties($prefix.o PROPERTIES EXTERNAL_OBJECT ON)
add_library(loopwise_$prefix STATIC $prefix.o "$${CMAKE_CURRENT_BINARY_DIR}/empty.c")
add_library(loopwise::$prefix ALIAS loopwise_$prefix)
target_include_directories(loopwise_$prefix PUBLIC "$${CMAKE_CURRENT_SOURCE_DIR}")
$flags
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    add_executable(example example.c)
    target_link_libraries(example PRIVATE loopwise::$prefix)
    enable_testing()
    add_test(NAME example COMMAND example)
endif()
