find_package(tomlplusplus REQUIRED)

backplane_add_library(config
    setting_places.cpp
    setting_places_${system}.cpp
    setting_table.cpp
    settings.cpp
    settings_file.cpp)
target_link_libraries(backplane_config PUBLIC backplane_system PRIVATE tomlplusplus::tomlplusplus)
if(WIN32)
    target_link_libraries(backplane_config PRIVATE Backplane::plugin_api) # for win32.hpp
endif()
