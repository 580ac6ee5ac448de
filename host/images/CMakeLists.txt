backplane_add_library(images image_file.cpp pixels.cpp)
target_link_libraries(backplane_images PUBLIC backplane_system)
add_subdirectory(decoder)
