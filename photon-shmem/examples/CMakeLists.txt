cmake_minimum_required(VERSION 3.13)
project(bucket_sort LANGUAGES C)

find_package(Photon 0.1 REQUIRED)

add_executable(bucket_sort bucket_sort.c)
target_compile_features(bucket_sort PRIVATE c_std_11)
target_link_libraries(bucket_sort PRIVATE Photon::shmem)
