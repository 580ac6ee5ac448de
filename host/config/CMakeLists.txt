backplane_add_library(config log.cpp progress_bar.cpp settings.cpp words.cpp)
