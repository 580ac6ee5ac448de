add_library(mock-vulkan MODULE mock_driver.cpp)
target_include_directories(mock-vulkan SYSTEM PRIVATE "${VULKAN_INCLUDE_DIR}")
target_include_directories(mock-vulkan PRIVATE "${PROJECT_SOURCE_DIR}/plugins/vulkan")
target_compile_options(mock-vulkan PRIVATE -O0 -U_FORTIFY_SOURCE)
set_target_properties(mock-vulkan PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/lib")

backplane_add_test(vulkan
    SOURCES discovery_test.cpp lavapipe_test.cpp
    LIBRARIES backplane_check backplane_decode backplane_tiny_model nlohmann_json::nlohmann_json
    DEPENDS host cpu-baseline vulkan mock-vulkan)
if(TARGET cuda)
    add_dependencies(test-vulkan cuda mock-cuda)
endif()
backplane_add_test(vulkan-shaders SOURCES shaders_test.cpp LIBRARIES backplane_vulkan_common)

find_file(BACKPLANE_LAVAPIPE NAMES lvp_icd.${CMAKE_SYSTEM_PROCESSOR}.json lvp_icd.json
    PATH_SUFFIXES share/vulkan/icd.d)
find_file(BACKPLANE_VALIDATION_LAYER VkLayer_khronos_validation.json
    PATH_SUFFIXES share/vulkan/explicit_layer.d)
mark_as_advanced(BACKPLANE_LAVAPIPE BACKPLANE_VALIDATION_LAYER)
set_property(SOURCE lavapipe_test.cpp PROPERTY COMPILE_DEFINITIONS
    BACKPLANE_LAVAPIPE="${BACKPLANE_LAVAPIPE}"
    BACKPLANE_VALIDATION_LAYER="${BACKPLANE_VALIDATION_LAYER}"
    BACKPLANE_TEST_FULL=$<BOOL:${BACKPLANE_TEST_FULL}>
    BACKPLANE_IS_SANITIZED=${is_sanitized})
