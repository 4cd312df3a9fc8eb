# find_package(Photon) reads this from PREFIX/lib/cmake/Photon. It defines the targets Photon::photon and,
# for OpenSHMEM, Photon::shmem.

get_filename_component(_photon_here "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_photon_prefix "${_photon_here}/../../.." ABSOLUTE)

if(NOT TARGET Photon::photon)
  add_library(Photon::photon SHARED IMPORTED)
  set_target_properties(Photon::photon PROPERTIES
    IMPORTED_LOCATION "${_photon_prefix}/lib/libphoton.so.1"
    IMPORTED_SONAME libphoton.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_photon_prefix}/include")
endif()

if(NOT TARGET Photon::shmem AND EXISTS "${_photon_prefix}/lib/libphoton_shmem.so.1")
  add_library(Photon::shmem SHARED IMPORTED)
  set_target_properties(Photon::shmem PROPERTIES
    IMPORTED_LOCATION "${_photon_prefix}/lib/libphoton_shmem.so.1"
    IMPORTED_SONAME libphoton_shmem.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_photon_prefix}/include")
endif()

unset(_photon_here)
unset(_photon_prefix)
