cmake_minimum_required(VERSION 3.25)
project(ExamplePlugin LANGUAGES C)

find_package(Backplane REQUIRED)

backplane_add_plugin(example example.c)
backplane_install_plugin(example)
