/* What the test programs share. */
#ifndef SUPPORT_H
#define SUPPORT_H

#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                            \
    do {                                                                                            \
        if (!(condition)) {                                                                         \
            fprintf(stderr, "PE %d, %s:%d, in %s: %s\n", shmem_my_pe(), __FILE__, __LINE__, __func__, #condition); \
            exit(90);                                                                               \
        }                                                                                           \
    } while (0)

#define COUNT(array) (sizeof(array) / sizeof *(array))

#endif
