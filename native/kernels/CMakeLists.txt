add_library(ringway_kernels STATIC exact.cpp supported.cpp)
target_compile_features(ringway_kernels PUBLIC cxx_std_20)
target_include_directories(ringway_kernels PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}/..")
set_target_properties(ringway_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)

# Compiles table.cpp into the namespace ringway::<name>, with the flags that follow the name.
function(ringway_add_kernel_set name)
  set(objects ringway_kernels_${name})
  add_library(${objects} OBJECT table.cpp)
  target_compile_features(${objects} PRIVATE cxx_std_20)
  target_include_directories(${objects} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}/..")
  target_compile_definitions(${objects} PRIVATE RINGWAY_KERNEL_SET=${name})
  set_target_properties(${objects} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # -O2 -fno-lto, in debug builds too: standard library functions must be inlined here and now. The
  #   linker could hand a copy that was left behind, AVX instructions and all, to baseline code.
  # -ffp-contract=off -fno-fast-math: every set rounds alike and sees NaN, whatever CXXFLAGS says.
  target_compile_options(${objects} PRIVATE -O2 -fno-lto -fno-fast-math -ffp-contract=off ${ARGN})
  # Only matters under ASan, where tracking the scope of every vector doubles the compile time.
  target_compile_options(${objects} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:-fno-sanitize-address-use-after-scope>)
  target_sources(ringway_kernels PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

ringway_add_kernel_set(baseline)

# Ask the compiler, as supported.cpp does: CMAKE_SYSTEM_PROCESSOR can be the host's in a cross build.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" RINGWAY_X86_64)
if(RINGWAY_X86_64)
  ringway_add_kernel_set(avx2 -mavx2 -mf16c)
  ringway_add_kernel_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
