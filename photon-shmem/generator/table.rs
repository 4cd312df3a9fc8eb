//! Every routine of the interface: how C declares it, and what carries it out.

use crate::routine::Row;
use crate::types::{
    BITWISE, COMPLEX, FLOATS, LONG_DOUBLE, MEM, NARROW, PLAIN, SHORTS, SIZES, Type,
};

const ARRAYS: &str = "TYPE *dest, const TYPE *source";
const STRIDES: &str = "ptrdiff_t dst, ptrdiff_t sst";
const ACTIVE_SET: &str = "int PE_start, int logPE_stride, int PE_size";
const TEAM: &str = "teams::get(routine, team)";
const SET: &str = "teams::active_set(routine, PE_start, logPE_stride, PE_size, pSync)";

pub fn rows() -> Vec<Row> {
    let families = [setup, heap, teams, transfers, atomics, collectives, reductions, waits, order];
    families.into_iter().flat_map(|family| family()).collect()
}

fn plain(rows: &[(&str, &str)]) -> Vec<Row> {
    rows.iter().map(|&(prototype, body)| Row::new(prototype, body)).collect()
}

fn integers() -> Vec<Type> {
    [PLAIN, SHORTS, NARROW, BITWISE].concat()
}

/// The standard types of transfers.
fn reals() -> Vec<Type> {
    [FLOATS, &[LONG_DOUBLE], &integers()].concat()
}

fn setup() -> Vec<Row> {
    plain(&[
        ("void shmem_init(void)", "setup::init(routine, false)"),
        (
            "int shmem_init_thread(int requested, int *provided)",
            "setup::init_thread(routine, requested, provided)",
        ),
        (
            "void shmem_query_thread(int *provided)",
            "routine.give(provided, world::get(routine).thread_level())",
        ),
        (
            "void shmem_query_initialized(int *initialized)",
            "routine.give(initialized, world::find().is_some().into())",
        ),
        ("void shmem_finalize(void)", "setup::finalize(routine)"),
        ("PHOTON_SHMEM_NORETURN void shmem_global_exit(int status)", "ending::global_exit(status)"),
        ("int shmem_my_pe(void)", "world::my_pe()"),
        ("int shmem_n_pes(void)", "world::n_pes()"),
        ("int shmem_pe_accessible(int pe)", "world::get(routine).pe(pe).is_some().into()"),
        (
            "int shmem_addr_accessible(const void *addr, int pe)",
            "world::get(routine).is_accessible(addr, pe).into()",
        ),
        ("void *shmem_ptr(const void *dest, int pe)", "world::get(routine).pointer(dest, pe)"),
        (
            "void shmem_info_get_version(int *major, int *minor)",
            "setup::version(routine, major, minor)",
        ),
        ("void shmem_info_get_name(char *name)", "setup::name(routine, name)"),
        // The specification has it, and the routines for caches, do nothing.
        ("void shmem_pcontrol(int level, ...)", ""),
        ("void shmem_clear_cache_inv(void)", ""),
        ("void shmem_set_cache_inv(void)", ""),
        ("void shmem_clear_cache_line_inv(void *dest)", ""),
        ("void shmem_set_cache_line_inv(void *dest)", ""),
        ("void shmem_udcflush(void)", ""),
        ("void shmem_udcflush_line(void *dest)", ""),
        ("void start_pes(int npes)", "setup::init(routine, true)"),
        ("int _my_pe(void)", "world::my_pe()"),
        ("int _num_pes(void)", "world::n_pes()"),
    ])
}

fn heap() -> Vec<Row> {
    plain(&[
        ("void *shmem_malloc(size_t size)", "heap::align(routine, 1, size)"),
        ("void *shmem_malloc_with_hints(size_t size, long hints)", "heap::align(routine, 1, size)"),
        ("void *shmem_calloc(size_t count, size_t size)", "heap::calloc(routine, count, size)"),
        (
            "void *shmem_align(size_t alignment, size_t size)",
            "heap::align(routine, alignment, size)",
        ),
        ("void *shmem_realloc(void *ptr, size_t size)", "heap::realloc(routine, ptr, size)"),
        ("void shmem_free(void *ptr)", "heap::free(routine, ptr)"),
        ("void *shmalloc(size_t size)", "heap::align(routine, 1, size)"),
        (
            "void *shmemalign(size_t alignment, size_t size)",
            "heap::align(routine, alignment, size)",
        ),
        ("void *shrealloc(void *ptr, size_t size)", "heap::realloc(routine, ptr, size)"),
        ("void shfree(void *ptr)", "heap::free(routine, ptr)"),
    ])
}

fn teams() -> Vec<Row> {
    plain(&[
        (
            "int shmem_team_my_pe(shmem_team_t team)",
            "teams::find(routine, team).map_or(-1, |team| team.own as c_int)",
        ),
        (
            "int shmem_team_n_pes(shmem_team_t team)",
            "teams::find(routine, team).map_or(-1, |team| team.size() as c_int)",
        ),
        (
            "int shmem_team_get_config(shmem_team_t team, long config_mask, shmem_team_config_t *config)",
            "teams::get_config(routine, team, config_mask, config)",
        ),
        (
            "int shmem_team_translate_pe(shmem_team_t src_team, int src_pe, shmem_team_t dest_team)",
            "teams::translate(routine, src_team, src_pe, dest_team).unwrap_or(-1)",
        ),
        (
            "int shmem_team_split_strided(shmem_team_t parent_team, int start, int stride, int size, \
             const shmem_team_config_t *config, long config_mask, shmem_team_t *new_team)",
            "splits::strided(routine, parent_team, (start, stride, size), (config, config_mask, new_team))",
        ),
        (
            "int shmem_team_split_2d(shmem_team_t parent_team, int xrange, \
             const shmem_team_config_t *xaxis_config, long xaxis_mask, shmem_team_t *xaxis_team, \
             const shmem_team_config_t *yaxis_config, long yaxis_mask, shmem_team_t *yaxis_team)",
            "splits::grid(routine, parent_team, xrange, (xaxis_config, xaxis_mask, xaxis_team), \
             (yaxis_config, yaxis_mask, yaxis_team))",
        ),
        ("void shmem_team_destroy(shmem_team_t team)", "splits::destroy(routine, team)"),
        (
            "void *shmem_team_ptr(shmem_team_t team, const void *dest, int pe)",
            "teams::pointer(routine, team, dest, pe)",
        ),
        (
            "int shmem_team_create_ctx(shmem_team_t team, long options, shmem_ctx_t *ctx)",
            "contexts::create(routine, team, options, ctx)",
        ),
        (
            "int shmem_ctx_create(long options, shmem_ctx_t *ctx)",
            "contexts::create(routine, teams::WORLD, options, ctx)",
        ),
        ("void shmem_ctx_destroy(shmem_ctx_t ctx)", "contexts::destroy(routine, ctx)"),
        (
            "int shmem_ctx_get_team(shmem_ctx_t ctx, shmem_team_t *team)",
            "contexts::get_team(routine, ctx, team)",
        ),
        // A session only hints that operations may be batched, which Photon does by itself.
        (
            "void shmem_ctx_session_start(shmem_ctx_t ctx, long options, \
             const shmem_ctx_session_config_t *config, long config_mask)",
            "_ = contexts::is_valid(routine, ctx)",
        ),
        ("void shmem_ctx_session_stop(shmem_ctx_t ctx)", "_ = contexts::is_valid(routine, ctx)"),
    ])
}

fn transfers() -> Vec<Row> {
    const WHOLE: &str = "size_t nelems";
    const SIGNAL: &str = "size_t nelems, uint64_t *sig_addr, uint64_t signal, int sig_op";
    let (single, blocks) =
        (format!("{STRIDES}, size_t nelems"), format!("{STRIDES}, size_t bsize, size_t nblocks"));
    let mut rows = Vec::new();
    for (verb, suffix, parameters, function, arguments) in [
        ("put", "", WHOLE, "put::<T, false>", "nelems"),
        ("put", "_nbi", WHOLE, "put::<T, true>", "nelems"),
        ("get", "", WHOLE, "get::<T, false>", "nelems"),
        ("get", "_nbi", WHOLE, "get::<T, true>", "nelems"),
        ("put", "_signal", SIGNAL, "put_signal::<T, false>", "nelems, (sig_addr, signal, sig_op)"),
        (
            "put",
            "_signal_nbi",
            SIGNAL,
            "put_signal::<T, true>",
            "nelems, (sig_addr, signal, sig_op)",
        ),
        ("iput", "", &single, "put_strided::<T>", "(dst, sst, 1, nelems)"),
        ("iget", "", &single, "get_strided::<T>", "(dst, sst, 1, nelems)"),
        ("ibput", "", &blocks, "put_strided::<T>", "(dst, sst, bsize, nblocks)"),
        ("ibget", "", &blocks, "get_strided::<T>", "(dst, sst, bsize, nblocks)"),
    ] {
        let body = format!("transfers::{function}(routine, ctx, dest, source, {arguments}, pe)");
        let widths = [SIZES, if verb.starts_with('i') { &[] } else { &[MEM] }].concat();
        for (name, types) in [(format!("@_{verb}"), reals()), (format!("{verb}@"), widths)] {
            let prototype = format!("void shmem_{name}{suffix}({ARRAYS}, {parameters}, int pe)");
            rows.push(Row::new(prototype, &body).of(&types));
        }
    }
    rows.extend([
        Row::new(
            "void shmem_@_p(TYPE *dest, TYPE value, int pe)",
            "transfers::p(routine, ctx, dest, value, pe)",
        )
        .of(&reals()),
        Row::new(
            "TYPE shmem_@_g(const TYPE *source, int pe)",
            "transfers::g(routine, ctx, source, pe)",
        )
        .of(&reals()),
    ]);
    for (name, op) in [("shmem_signal_set", "SET"), ("shmem_signal_add", "ADD")] {
        let body = format!(
            "atomics::change::<u64, {{ atomics::{op} }}>(routine, ctx, sig_addr, signal, pe)"
        );
        rows.push(
            Row::new(format!("void {name}(uint64_t *sig_addr, uint64_t signal, int pe)"), body)
                .generic(Some(name)),
        );
    }
    rows.into_iter().map(Row::in_contexts).collect()
}

fn atomics() -> Vec<Row> {
    const VALUE: (&str, &str) = ("TYPE *dest, TYPE value", "dest, value, value");
    const ONE: (&str, &str) = ("TYPE *dest", "dest, 1, 1");
    let standard = &[PLAIN, BITWISE].concat()[..];
    let extended = &[FLOATS, standard].concat()[..];
    let mut rows = Vec::new();
    let read = ("const TYPE *source", "source.cast_mut(), T::default(), T::default()");
    let compared = ("TYPE *dest, TYPE cond, TYPE value", "dest, cond, value");
    // Those that fetch: the name, the deprecated name, the types, the operation, and its operands.
    for (name, old, types, op, (parameters, arguments)) in [
        ("fetch", Some("fetch"), extended, "READ", read),
        ("swap", Some("swap"), extended, "SET", VALUE),
        ("compare_swap", Some("cswap"), standard, "COMPARE", compared),
        ("fetch_inc", Some("finc"), standard, "ADD", ONE),
        ("fetch_add", Some("fadd"), standard, "ADD", VALUE),
        ("fetch_and", None, BITWISE, "AND", VALUE),
        ("fetch_or", None, BITWISE, "OR", VALUE),
        ("fetch_xor", None, BITWISE, "XOR", VALUE),
    ] {
        let body =
            format!("atomics::fetch::<T, {{ atomics::{op} }}>(routine, ctx, {arguments}, pe)");
        let row =
            |name| Row::new(format!("TYPE shmem_@_{name}({parameters}, int pe)"), &body).of(types);
        rows.push(row(format!("atomic_{name}")).in_contexts());
        rows.extend(old.map(|old| row(old.into())));
        let prototype =
            format!("void shmem_@_atomic_{name}_nbi(TYPE *fetch, {parameters}, int pe)");
        let body = format!(
            "atomics::fetch_later::<T, {{ atomics::{op} }}>(routine, ctx, fetch, {arguments}, pe)"
        );
        rows.push(Row::new(prototype, body).of(types).in_contexts());
    }
    for (name, is_old, types, op, (parameters, value)) in [
        ("set", true, extended, "SET", (VALUE.0, "value")),
        ("inc", true, standard, "ADD", (ONE.0, "1")),
        ("add", true, standard, "ADD", (VALUE.0, "value")),
        ("and", false, BITWISE, "AND", (VALUE.0, "value")),
        ("or", false, BITWISE, "OR", (VALUE.0, "value")),
        ("xor", false, BITWISE, "XOR", (VALUE.0, "value")),
    ] {
        let body =
            format!("atomics::change::<T, {{ atomics::{op} }}>(routine, ctx, dest, {value}, pe)");
        let row =
            |name| Row::new(format!("void shmem_@_{name}({parameters}, int pe)"), &body).of(types);
        rows.push(row(format!("atomic_{name}")).in_contexts());
        rows.extend(is_old.then(|| row(name.into())));
    }
    rows.push(Row::new(
        "long shmem_swap(long *dest, long value, int pe)",
        "atomics::fetch::<i64, { atomics::SET }>(routine, ctx, dest, value, value, pe)",
    ));
    rows
}

fn collectives() -> Vec<Row> {
    let mut rows = plain(&[
        ("void shmem_barrier_all(void)", "collectives::barrier_all(routine)"),
        (
            "void shmem_sync_all(void)",
            "collectives::sync(routine, &teams::get(routine, teams::WORLD))",
        ),
        (
            "int shmem_team_sync(shmem_team_t team)",
            &format!("collectives::sync(routine, &{TEAM}); 0"),
        ),
        (
            &format!("void shmem_barrier({ACTIVE_SET}, long *pSync)"),
            &format!("collectives::barrier(routine, &{SET})"),
        ),
        (
            &format!("void shmem_sync({ACTIVE_SET}, long *pSync)"),
            &format!("collectives::sync(routine, &{SET})"),
        ),
    ]);
    for (name, function, parameters, arguments) in [
        ("broadcast", "broadcast", "size_t nelems, int PE_root", "nelems, PE_root"),
        ("collect", "collect", "size_t nelems", "nelems, false"),
        ("fcollect", "collect", "size_t nelems", "nelems, true"),
        ("alltoall", "alltoall", "size_t nelems", "(1, 1), nelems"),
        ("alltoalls", "alltoall", &format!("{STRIDES}, size_t nelems"), "(dst, sst), nelems"),
    ] {
        let call = |members| {
            format!(
                "collectives::{function}(routine, &{members}, dest.cast(), source.cast(), size_of::<T>(), {arguments})"
            )
        };
        let on_team = |name| {
            Row::new(
                format!("int shmem_{name}(shmem_team_t team, {ARRAYS}, {parameters})"),
                call(TEAM) + "; 0",
            )
        };
        rows.extend([
            on_team(format!("@_{name}")).of(&reals()),
            on_team(format!("{name}@")).of(&[MEM]),
            Row::new(
                format!("void shmem_{name}@({ARRAYS}, {parameters}, {ACTIVE_SET}, long *pSync)"),
                call(SET),
            )
            .of(&SIZES[2..4]),
        ]);
    }
    rows
}

fn reductions() -> Vec<Row> {
    let numbers = [&reals(), COMPLEX].concat();
    let call = |op: &str, members, count, extent| {
        let op =
            format!("arithmetic::Operator::of::<T, {{ arithmetic::{} }}>()", op.to_uppercase());
        format!(
            "collectives::reduce(routine, &{members}, dest.cast(), source.cast(), {count}, &const {{ {op} }}, Extent::{extent})"
        )
    };
    let mut rows = Vec::new();
    for (ops, types) in [
        (&["and", "or", "xor"][..], &integers()),
        (&["min", "max"], &reals()),
        (&["sum", "prod"], &numbers),
    ] {
        for op in ops {
            let on_team =
                format!("int shmem_@_{op}_reduce(shmem_team_t team, {ARRAYS}, size_t nreduce)");
            let on_set = format!(
                "void shmem_@_{op}_to_all({ARRAYS}, int nreduce, {ACTIVE_SET}, TYPE *pWrk, long *pSync)"
            );
            rows.push(Row::new(on_team, call(op, TEAM, "nreduce", "All") + "; 0").of(types));
            rows.push(
                Row::new(on_set, call(op, SET, "routine.count(nreduce)", "All"))
                    .of(types)
                    .generic(None),
            );
        }
    }
    for (name, extent) in [("inscan", "UpToOwn"), ("exscan", "BeforeOwn")] {
        let prototype =
            format!("int shmem_@_sum_{name}(shmem_team_t team, {ARRAYS}, size_t nelems)");
        rows.push(Row::new(prototype, call("sum", TEAM, "nelems", extent) + "; 0").of(&numbers));
    }
    rows
}

fn waits() -> Vec<Row> {
    let mut rows = vec![
        Row::new(
            "void shmem_@_wait_until(TYPE *ivar, int cmp, TYPE cmp_value)",
            "_ = waits::until(routine, ivar, cmp, cmp_value)",
        ),
        Row::new(
            "void shmem_@_wait(TYPE *ivar, TYPE cmp_value)",
            "_ = waits::until(routine, ivar, waits::NE, cmp_value)",
        ),
        Row::new(
            "int shmem_@_test(TYPE *ivar, int cmp, TYPE cmp_value)",
            "waits::test(routine, ivar, cmp, cmp_value).into()",
        ),
    ];
    for (suffix, value, values) in [
        ("", "TYPE cmp_value", "(&raw const cmp_value, 0)"),
        ("_vector", "const TYPE *cmp_values", "(cmp_values, 1)"),
    ] {
        for (result, name, indices, call) in [
            ("void", "wait_until_all", "", "_ = SET.all(true)"),
            ("size_t", "wait_until_any", "", "SET.any(true)"),
            ("size_t", "wait_until_some", " size_t *indices,", "SET.some(true, indices)"),
            ("int", "test_all", "", "SET.all(false).into()"),
            ("size_t", "test_any", "", "SET.any(false)"),
            ("size_t", "test_some", " size_t *indices,", "SET.some(false, indices)"),
        ] {
            rows.push(Row::new(
                format!("{result} shmem_@_{name}{suffix}(TYPE *ivars, size_t nelems,{indices} const int *status, int cmp, {value})"),
                call.replace("SET", &format!("waits::Set::new(routine, ivars, nelems, status, cmp, {values})")),
            ));
        }
    }
    let typed = rows.into_iter().map(|row| row.of(&[PLAIN, SHORTS, BITWISE].concat()));
    let others = plain(&[
        (
            "void shmem_wait_until(long *ivar, int cmp, long cmp_value)",
            "_ = waits::until(routine, ivar, cmp, cmp_value)",
        ),
        (
            "void shmem_wait(long *ivar, long cmp_value)",
            "_ = waits::until(routine, ivar, waits::NE, cmp_value)",
        ),
        (
            "uint64_t shmem_signal_wait_until(uint64_t *sig_addr, int cmp, uint64_t cmp_value)",
            "waits::until(routine, sig_addr, cmp, cmp_value)",
        ),
        (
            "uint64_t shmem_signal_fetch(const uint64_t *sig_addr)",
            "waits::signal_fetch(routine, sig_addr)",
        ),
    ]);
    typed.chain(others).collect()
}

fn order() -> Vec<Row> {
    let rows = plain(&[
        ("void shmem_fence(void)", "order::fence(routine, ctx)"),
        ("void shmem_quiet(void)", "order::quiet(routine, ctx)"),
        (
            "void shmem_pe_quiet(const int *target_pes, size_t npes)",
            "order::pe_quiet(routine, ctx, target_pes, npes)",
        ),
    ]);
    let locks = plain(&[
        ("void shmem_set_lock(long *lock)", "locks::Lock::at(routine, lock).set()"),
        ("int shmem_test_lock(long *lock)", "(!locks::Lock::at(routine, lock).try_set()).into()"),
        ("void shmem_clear_lock(long *lock)", "locks::Lock::at(routine, lock).clear()"),
    ]);
    rows.into_iter().map(Row::in_contexts).chain(locks).collect()
}
