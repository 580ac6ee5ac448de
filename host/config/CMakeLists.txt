backplane_add_library(config log.cpp settings.cpp words.cpp)
