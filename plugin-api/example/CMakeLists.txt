backplane_add_plugin(example example.c)

# Outside the plugin directory: as an accelerator it would be chosen by default, and it is slow.
set_target_properties(example PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/examples")
