/* The cases that one job runs, one after the other. */
#ifndef CASES_H
#define CASES_H

#include "../support.h"

enum { LONGEST_ID = 40, LEDGER_ENTRIES = 512 };

#define CASES(X)                                       \
    X(a_range_inside_a_region_shares_its_key)          \
    X(each_of_ten_thousand_regions_is_found)           \
    X(puts_and_gets_move_every_size)                   \
    X(either_id_can_be_left_out)                       \
    X(byte_ids_reach_callbacks)                        \
    X(posts_queue_and_keep_their_order)                \
    X(a_failure_spoils_one_probe)                      \
    X(atomics_return_the_old_value)                    \
    X(offers_match_by_tag_and_end_with_a_fin)          \
    X(an_announcement_finds_a_buffer_for_any_source)   \
    X(direct_transfers_end_in_their_requests)          \
    X(messages_are_owned_and_bounded)                  \
    X(messages_land_in_the_receives_that_they_fit)     \
    X(receives_match_in_any_order)                     \
    X(long_messages_fill_fresh_memory)                 \
    X(a_short_or_cancelled_receive_takes_nothing)      \
    X(a_posted_event_wakes_a_waiter)                   \
    X(parts_share_one_completion)                      \
    X(a_block_of_a_grid_goes_there_and_back)           \
    X(a_long_list_of_parts_moves)                      \
    X(updates_work_on_every_type)                      \
    X(accumulates_reduce_into_the_target)              \
    X(a_direct_pointer_leads_into_allocated_memory)    \
    X(signals_fences_and_flushes_order_puts)           \
    X(endpoints_keep_their_traffic_apart)              \
    X(attributes_are_read_and_set)                     \
    X(classic_collectives_end_in_a_local_id)           \
    X(every_collective_runs_blocking_and_posted)       \
    X(a_group_leaves_the_others_alone)                 \
    X(block_collectives_run_in_every_form)             \
    X(a_posted_scatter_leaves_its_input_alone)         \
    X(reductions_keep_locations_and_the_rank_order)    \
    X(wrong_blocks_and_reductions_are_refused)         \
    X(small_stacks_move_between_threads)               \
    X(many_posters_work_beside_two_probers)            \
    X(a_gibibyte_registers_in_one_call)                \
    X(a_key_outlasts_its_release_by_another_thread)    \
    X(puts_retire_while_the_target_never_probes)       \
    X(a_later_id_follows_a_retired_bare_put)           \
    X(read_only_memory_is_only_a_source)               \
    X(overlapping_transfers_read_before_they_write)    \
    X(forty_thousand_offers_match_in_reverse)          \
    X(a_freed_group_is_refused)                        \
    X(an_event_is_released_once)                       \
    X(registered_memory_is_not_freed)                  \
    X(the_time_limit_ends_every_wait)                  \
    X(a_wild_address_names_the_real_region)            \
    X(absurd_counts_are_refused)                       \
    X(absurd_requests_are_refused)                     \
    X(a_datagram_is_probed_and_then_received)          \
    X(probed_datagrams_are_bounded)                    \
    X(a_registered_address_gets_every_ranks_multicast) \
    X(datagrams_are_events_on_any_endpoint)            \
    X(the_io_forwarder_is_refused)

#define DECLARE(name) void name(void);
CASES(DECLARE)

#endif
