/* The I/O forwarder, which Photon does not have. */
#ifndef PHOTON_IO_H
#define PHOTON_IO_H

#include "photon.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    PHOTON_CI = 0,
    PHOTON_RI,
    PHOTON_SI,
    PHOTON_FI,
    PHOTON_IO,
    PHOTON_MTU,
    PHOTON_GET_ALIGN,
    PHOTON_PUT_ALIGN,
    PHOTON_COMP_ORDER
} photon_info_t;

/* Each sets photon_last_error, and the first two return PHOTON_ERROR. */
int photon_io_init(char *file, int amode, void *view, int niter);
int photon_io_finalize(void);
void photon_io_print_info(void *io);

#ifdef __cplusplus
}
#endif

#endif
