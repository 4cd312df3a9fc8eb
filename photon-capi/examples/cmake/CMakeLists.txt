cmake_minimum_required(VERSION 3.13)
project(squares LANGUAGES CXX)

find_package(Photon 0.1 REQUIRED)

add_executable(squares squares.cpp)
target_compile_features(squares PRIVATE cxx_std_11)
target_link_libraries(squares PRIVATE Photon::photon)
