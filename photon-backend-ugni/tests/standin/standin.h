/* The interface of the stand-in, in C. The layout check is tried on it; it is not Cray's header. */
#include <stdint.h>

typedef enum {
    GNI_RC_SUCCESS, GNI_RC_NOT_DONE, GNI_RC_INVALID_PARAM, GNI_RC_ERROR_RESOURCE, GNI_RC_TIMEOUT,
    GNI_RC_PERMISSION_ERROR, GNI_RC_DESCRIPTOR_ERROR, GNI_RC_ALIGNMENT_ERROR, GNI_RC_INVALID_STATE,
    GNI_RC_NO_MATCH, GNI_RC_SIZE_ERROR, GNI_RC_TRANSACTION_ERROR, GNI_RC_ILLEGAL_OP,
    GNI_RC_ERROR_NOMEM
} gni_return_t;

enum {
    GNI_POST_RDMA_PUT = 1, GNI_POST_RDMA_GET = 2, GNI_POST_FMA_PUT = 3, GNI_POST_FMA_GET = 5,
    GNI_POST_AMO = 6, GNI_CQMODE_GLOBAL_EVENT = 2, GNI_CQMODE_REMOTE_EVENT = 4,
    GNI_DLVMODE_PERFORMANCE = 0, GNI_CQ_NOBLOCK = 0, GNI_MEM_READWRITE = 0, GNI_MEM_READ_ONLY = 1,
    GNI_CDM_MODE_FORK_FULLCOPY = 2, GNI_CDM_MODE_ERR_NO_KILL = 8, GNI_CDM_MODE_FMA_SHARED = 0x20000,
    GNI_FMA_ATOMIC_FADD = 8, GNI_FMA_ATOMIC_CSWAP = 13
};

typedef struct cdm *gni_cdm_handle_t;
typedef struct nic *gni_nic_handle_t;
typedef struct ep *gni_ep_handle_t;
typedef struct cq *gni_cq_handle_t;
typedef uint64_t gni_cq_entry_t;
typedef struct { uint64_t qword1, qword2; } gni_mem_handle_t;

typedef struct {
    void *next_descr, *prev_descr;
    uint64_t post_id, status;
    uint16_t cq_mode_complete;
    int type;
    uint16_t cq_mode, dlvr_mode;
    uint64_t local_addr;
    gni_mem_handle_t local_mem_hndl;
    uint64_t remote_addr;
    gni_mem_handle_t remote_mem_hndl;
    uint64_t length;
    uint16_t rdma_mode;
    gni_cq_handle_t src_cq_hndl;
    uint64_t sync_flag_value, sync_flag_addr;
    int amo_cmd;
    uint64_t first_operand, second_operand, cqwrite_value;
    int ce_cmd;
    uint32_t ce_mode;
    uint64_t ce_red_id;
} gni_post_descriptor_t;

gni_return_t GNI_GetVersion(uint32_t *), GNI_GetDeviceType(int *),
    GNI_GetPtag(uint32_t, uint32_t, uint8_t *),
    GNI_CdmGetNicAddress(uint32_t, uint32_t *, uint32_t *),
    GNI_CdmCreate(uint32_t, uint8_t, uint32_t, uint32_t, gni_cdm_handle_t *),
    GNI_CdmAttach(gni_cdm_handle_t, uint32_t, uint32_t *, gni_nic_handle_t *),
    GNI_CdmDestroy(gni_cdm_handle_t),
    GNI_CqCreate(gni_nic_handle_t, uint32_t, uint32_t, uint32_t, void (*)(gni_cq_entry_t *, void *),
                 void *, gni_cq_handle_t *),
    GNI_CqDestroy(gni_cq_handle_t), GNI_CqGetEvent(gni_cq_handle_t, gni_cq_entry_t *),
    GNI_GetCompleted(gni_cq_handle_t, gni_cq_entry_t, gni_post_descriptor_t **),
    GNI_CqErrorStr(gni_cq_entry_t, void *, uint32_t),
    GNI_CqErrorRecoverable(gni_cq_entry_t, uint32_t *),
    GNI_EpCreate(gni_nic_handle_t, gni_cq_handle_t, gni_ep_handle_t *),
    GNI_EpBind(gni_ep_handle_t, uint32_t, uint32_t),
    GNI_EpSetEventData(gni_ep_handle_t, uint32_t, uint32_t), GNI_EpUnbind(gni_ep_handle_t),
    GNI_EpDestroy(gni_ep_handle_t),
    GNI_MemRegister(gni_nic_handle_t, uint64_t, uint64_t, gni_cq_handle_t, uint32_t, uint32_t,
                    gni_mem_handle_t *),
    GNI_MemDeregister(gni_nic_handle_t, gni_mem_handle_t *),
    GNI_PostFma(gni_ep_handle_t, gni_post_descriptor_t *),
    GNI_PostRdma(gni_ep_handle_t, gni_post_descriptor_t *);
uint64_t gni_cq_get_rem_inst_id(gni_cq_entry_t);
