backplane_add_test(packaging
    SOURCES install_test.cpp
    LIBRARIES backplane_config backplane_tiny_model nlohmann_json::nlohmann_json
    DEPENDS manual)

set(facts SOURCE_DIRECTORY="${PROJECT_SOURCE_DIR}"
    CMAKE_PROGRAM="${CMAKE_COMMAND}" PREFIX="${CMAKE_INSTALL_PREFIX}")
foreach(folder BINDIR DATADIR LIBDIR LIBEXECDIR MANDIR SYSCONFDIR)
    list(APPEND facts ${folder}="${CMAKE_INSTALL_FULL_${folder}}")
endforeach()
list(TRANSFORM facts PREPEND BACKPLANE_)
target_compile_definitions(test-packaging PRIVATE ${facts})

# The model that check-packages.sh runs.
add_executable(write-tiny-model write_tiny_model.cpp)
target_link_libraries(write-tiny-model PRIVATE backplane_tiny_model)
set_target_properties(write-tiny-model PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")

add_test(NAME "packaging: the manual's links"
    COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/manual_test.py")
add_test(NAME "packaging: the recipes' facts"
    COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/recipes_test.py")
