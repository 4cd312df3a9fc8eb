/* The specification asks for this header, which is for extensions. Photon has none. */
#include <shmem.h>
