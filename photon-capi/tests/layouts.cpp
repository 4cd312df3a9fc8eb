// The values and layouts that programs were compiled against, and a put in the style of C++.
#include <photon_config.h>

#include <cstddef>
#include <netinet/in.h>
#include <photon.h>
#include <photon_ext.h>
#include <photon_io.h>
#include <string>

#include "support.h"

#define IS(value, wanted) static_assert((value) == (wanted), #value)
#define AT(type, member, offset) IS(offsetof(type, member), offset)

IS(sizeof(photon_rid), 8);
IS(sizeof(photon_cid), 16);
AT(photon_cid, data, 0);
AT(photon_cid, size, 8);
IS(sizeof(photon_buffer_t), 32);
AT(photon_buffer_t, priv.key1, 24);
IS(sizeof(photon_addr), 16);
AT(photon_addr, blkaddr.blk3, 12);
IS(sizeof(photon_status_t), 48);
AT(photon_status_t, src_addr.global.proc_id, 8);
AT(photon_status_t, tag, 32);
AT(photon_status_t, error, 40);
IS(sizeof(photon_event_t), 120);
IS(sizeof(photon_dimension_t), 24);
AT(photon_dimension_t, local, 8);
AT(photon_dimension_t, remote, 16);
IS(sizeof(photon_stride_nd_t), 24);
AT(photon_stride_nd_t, count, 8);
AT(photon_stride_nd_t, dimensions, 16);
IS(sizeof(photon_collective_t), 56);
IS(sizeof(photon_reduction_t), 32);
AT(photon_reduction_t, context, 8);
AT(photon_reduction_t, size, 16);
AT(photon_reduction_t, commutes, 24);
IS(sizeof(photon_collective_extras_t), 40);
AT(photon_collective_extras_t, in_offsets, 8);
AT(photon_collective_extras_t, out_counts, 16);
AT(photon_collective_extras_t, out_offsets, 24);
AT(photon_collective_extras_t, reduction, 32);

IS(sizeof(photon_config_t), 208);
AT(photon_config_t, ibv.ib_dev, 16);
AT(photon_config_t, ugni.bte_thresh, 56);
AT(photon_config_t, fi.provider, 96);
AT(photon_config_t, forwarder.use_forwarder, 104);
AT(photon_config_t, cap.max_cid_size, 120);
AT(photon_config_t, cap.ledger_entries, 140);
AT(photon_config_t, attr.comp_order, 160);
AT(photon_config_t, exch.barrier, 168);
AT(photon_config_t, comm, 184);
AT(photon_config_t, coll, 200);

IS(PHOTON_ERROR_NOINIT | PHOTON_ERROR << 4 | PHOTON_ERROR_RESOURCE << 8, 0x421);
IS(PHOTON_EXCH_MPI | PHOTON_EXCH_PMI << 4 | PHOTON_EXCH_EXTERNAL << 8, 0x821);
IS(PHOTON_BACKEND_VERBS | PHOTON_BACKEND_UGNI << 4 | PHOTON_BACKEND_FI << 8, 0x321);
IS(PHOTON_REQ_PWC_NO_LCE | PHOTON_REQ_PWC_NO_RCE << 4 | PHOTON_COLL_IFACE_PWC << 8, 0x142);
IS(PHOTON_DATATYPE_LAST | PHOTON_ATOMIC_SUM << 4 | PHOTON_COMP_ORDER << 8, 0x83e);
IS(PHOTON_EVENT_KIND_RECEIVED | PHOTON_UPDATE_READ << 4 | PHOTON_COLL_OP_MAXLOC << 8, 0x99a);
IS(PHOTON_COLLECTIVE_EXCLUSIVE_SCAN | PHOTON_COLLECTIVE_REDUCE_SCATTERV << 4, 0x108);

int main()
{
    CHECK(PHOTON_BACKEND_TO_STRING[PHOTON_BACKEND_FI] == std::string("fi"));
    CHECK(PHOTON_ORDER_TO_STRING[PHOTON_ORDER_STRICT] == std::string("strict"));
    CHECK(PHOTON_COLL_IFACE_TO_STRING[PHOTON_COLL_IFACE_PWC] == std::string("pwc"));

    photon_config_t config = configuration(PHOTON_EXCH_PMI);
    OK(photon_init(&config));
    window w = open_window(16, 1);
    const std::string greeting = "from " + std::to_string(SELF);
    photon_buffer_t from = {reinterpret_cast<uintptr_t>(greeting.c_str()), greeting.size(), {0, 0}};
    OK(photon_put_with_completion(NEXT, from.size, &from, &w.next, id(1), id(2), NO_LCE));
    expect(LEDGER, 2, PREVIOUS);
    CHECK(reinterpret_cast<char *>(w.bytes) == "from " + std::to_string(PREVIOUS));
    close_window(&w);
    OK(photon_finalize());
    printf("rank %d of %d passed\n", config.address, config.nproc);
}
