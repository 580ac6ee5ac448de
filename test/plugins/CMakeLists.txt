add_subdirectory(cpu)
if(TARGET cuda)
    add_subdirectory(cuda)
endif()
