# What the plugin is built with. FindVulkan is of no use: it wants the loader, which we never link,
# and does not find the volk that Debian ships as a source file.
find_path(VULKAN_INCLUDE_DIR vulkan/vulkan_core.h HINTS ENV VULKAN_SDK PATH_SUFFIXES include)
find_file(VOLK_SOURCE volk.c HINTS ENV VULKAN_SDK PATH_SUFFIXES include include/volk volk)
find_program(GLSLC glslc HINTS ENV VULKAN_SDK PATH_SUFFIXES bin)
if(VULKAN_INCLUDE_DIR AND VOLK_SOURCE AND GLSLC)
    set(VULKAN_TOOLS_FOUND TRUE)
endif()
