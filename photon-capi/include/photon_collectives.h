/* The kinds of collective, and their operators. */
#ifndef PHOTON_COLLECTIVES_H
#define PHOTON_COLLECTIVES_H

#include "photon_attributes.h"

/* Each of these offers every collective. */
typedef enum {
    PHOTON_COLL_IFACE_DEFAULT = 0,
    PHOTON_COLL_IFACE_PWC,
    PHOTON_COLL_IFACE_NBC,
    PHOTON_COLL_IFACE_MAX
} photon_cfg_coll_iface_t;

static const char *const PHOTON_COLL_IFACE_TO_STRING[] PHOTON_UNUSED = {
    "default", "pwc", "nbc", "INVALID_COLL_IFACE"
};

/* The kinds that begin with I do not block. */
typedef enum {
    PHOTON_COLL_BARRIER = 1,
    PHOTON_COLL_IBARRIER,
    PHOTON_COLL_ALLREDUCE,
    PHOTON_COLL_IALLREDUCE,
    PHOTON_COLL_SCAN,
    PHOTON_COLL_ISCAN,
    PHOTON_COLL_MAXVAL
} photon_coll;

typedef enum {
    PHOTON_COLL_OP_SUM = 1,
    PHOTON_COLL_OP_MIN,
    PHOTON_COLL_OP_MAX,
    PHOTON_COLL_OP_PROD,
    PHOTON_COLL_OP_AND, /* these three are bitwise, and take integers */
    PHOTON_COLL_OP_OR,
    PHOTON_COLL_OP_XOR,
    /* These two take pairs of 16 bytes, such as struct { double value; int64_t location; }. They keep
     * the location of the value that wins, and the lowest one among equals. */
    PHOTON_COLL_OP_MINLOC,
    PHOTON_COLL_OP_MAXLOC
} photon_coll_op;

#endif
