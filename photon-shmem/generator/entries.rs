//! The functions that the library exports: each routine, and its twin for profilers.
//!
//! Neither calls the other, so a profiler's own definition of one changes nothing else.

use crate::routine::{Routine, Row};
use crate::types::LONG_DOUBLE;

pub fn write(rows: &[Row]) -> String {
    let mut text = String::new();
    for row in rows {
        for routine in row.routines() {
            for symbol in [routine.name.clone(), format!("p{}", routine.name)] {
                let by_value = routine.result == "TYPE"
                    || routine.parameters.iter().any(|(kind, _)| kind == "TYPE");
                text += &match by_value && routine.element.name == LONG_DOUBLE.name {
                    // Rust can neither take nor return one, so the entry jumps to C.
                    true => format!("jump!({symbol} => photon_{});\n", routine.name),
                    false => entry(&symbol, &routine, &row.body),
                };
            }
        }
    }
    text
}

fn entry(symbol: &str, routine: &Routine, body: &str) -> String {
    let rust = |c: &str| rust_type(c, routine.element.rust);
    let parameters =
        routine.parameters.iter().map(|(kind, name)| format!("{name}: {}", rust(kind)));
    let parameters = parameters.collect::<Vec<_>>().join(", ");
    let has_context = routine.parameters.iter().any(|(_, name)| name == "ctx");
    let context = if has_context { "" } else { "let ctx = contexts::DEFAULT; " };
    let result = if routine.result.ends_with("void") { "()".into() } else { rust(&routine.result) };
    format!(
        "#[unsafe(no_mangle)] unsafe extern \"C\" fn {symbol}({parameters}) -> {result} {{ type T = {}; \
         let routine = Routine::named(c\"{}\"); {context}unsafe {{ {body} }} }}\n",
        routine.element.rust, routine.name
    )
}

fn rust_type(c: &str, element: &str) -> String {
    if let Some(target) = c.strip_suffix(" *") {
        return match target.strip_prefix("const ") {
            Some(target) => format!("*const {}", rust_type(target, element)),
            None => format!("*mut {}", rust_type(target, element)),
        };
    }
    match c {
        "TYPE" => element,
        "void" | "char" | "shmem_ctx_session_config_t" => "u8",
        "int" => "c_int",
        "long" => "i64",
        "uint64_t" => "u64",
        "size_t" => "usize",
        "ptrdiff_t" => "isize",
        "shmem_ctx_t" => "contexts::Handle",
        "shmem_team_t" => "teams::Handle",
        "shmem_team_config_t" => "teams::Config",
        _ => panic!("the table has the unknown type {c}"),
    }
    .into()
}
