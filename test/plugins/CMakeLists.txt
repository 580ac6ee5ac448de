add_subdirectory(cpu)
if(TARGET cuda)
    add_subdirectory(cuda)
endif()
if(TARGET vulkan AND NOT WIN32) # its tests choose a driver through the Linux loader
    add_subdirectory(vulkan)
endif()
