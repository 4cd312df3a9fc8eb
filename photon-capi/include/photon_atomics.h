/* The types of atomics and reductions, and the operations of photon_atomic. */
#ifndef PHOTON_ATOMICS_H
#define PHOTON_ATOMICS_H

typedef enum {
    PHOTON_INT8 = 0,
    PHOTON_UINT8,
    PHOTON_INT16,
    PHOTON_UINT16,
    PHOTON_INT32,
    PHOTON_UINT32,
    PHOTON_INT64,
    PHOTON_UINT64,
    PHOTON_FLOAT,
    PHOTON_DOUBLE,
    PHOTON_FLOAT_COMPLEX,
    PHOTON_DOUBLE_COMPLEX,
    PHOTON_LONG_DOUBLE,
    PHOTON_LONG_DOUBLE_COMPLEX,
    PHOTON_DATATYPE_LAST
} photon_datatype;

typedef enum {
    PHOTON_ATOMIC_MIN = 1,
    PHOTON_ATOMIC_MAX,
    PHOTON_ATOMIC_SUM,
    PHOTON_ATOMIC_LAST
} photon_atomic_op;

#endif
