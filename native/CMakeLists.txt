# Everything but the bindings builds without Python. Configured by itself, this folder builds the
# native tests; see tests/native/test_sanitizers.py.
cmake_minimum_required(VERSION 3.20)
project(ringway_native LANGUAGES CXX)

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
find_package(Threads REQUIRED)

add_subdirectory(kernels)

add_library(ringway_engine STATIC
  engine/context.cpp
  engine/driver.cpp
  engine/engine.cpp
  engine/engine_membership.cpp
  engine/mailbox.cpp
  engine/messages.cpp
  engine/roster.cpp
  engine/runner.cpp
  engine/unpacker.cpp
  engine/watch.cpp
  flows/sharing.cpp
  flows/timeline.cpp
  shm/doorbell.cpp
  shm/queue.cpp
  shm/seat.cpp
  shm/transport.cpp
  tcp/handshake.cpp
  tcp/link.cpp
  tcp/rail.cpp
  tcp/rails.cpp
  tcp/socket.cpp
  tcp/transport.cpp)
# As one translation unit, since most of the time to compile a file goes to the standard headers.
set_target_properties(ringway_engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(ringway_engine PUBLIC ringway_kernels Threads::Threads)

if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  add_subdirectory(tests)
endif()
