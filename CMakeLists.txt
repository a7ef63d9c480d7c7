cmake_minimum_required(VERSION 3.18...4.1)
project(h5feed LANGUAGES CXX)

option(H5FEED_WERROR "Treat compiler warnings as errors" OFF)
set(H5FEED_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cpp/*.cpp)
if(H5FEED_SANITIZE)
  pybind11_add_module(_core NO_EXTRAS ${sources})
  target_compile_options(_core PRIVATE -fsanitize=${H5FEED_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  target_link_options(_core PRIVATE -fsanitize=${H5FEED_SANITIZE})
else()
  pybind11_add_module(_core ${sources})
endif()

target_include_directories(_core PRIVATE cpp)
target_link_libraries(_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(_core PRIVATE _FILE_OFFSET_BITS=64)
target_compile_options(_core PRIVATE -Wall -Wextra -Wshadow -Wconversion)
# Unpacked numbers equal NumPy's only if a product is rounded before the sum, which ARM would skip.
target_compile_options(_core PRIVATE -ffp-contract=off)
if(H5FEED_WERROR)
  target_compile_options(_core PRIVATE -Werror)
endif()

install(TARGETS _core LIBRARY DESTINATION h5feed)
