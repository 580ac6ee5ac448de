backplane_add_library(write
    encode.cpp
    gguf_writer.cpp
    k_quants.cpp
    quantizer.cpp
    recipes.cpp)
target_link_libraries(backplane_write PUBLIC backplane_gguf PRIVATE Threads::Threads)

# Its search spends its time in sums that may only be vectorized with these.
set_source_files_properties(k_quants.cpp PROPERTIES
    COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math")
