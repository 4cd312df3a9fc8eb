//! Compares the declarations in `sys` with a C header, by having a C compiler check them.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use crate::sys::{CODE_NAMES, CONSTANTS, Descriptor, FIELDS, FUNCTIONS};

const STANDIN: &str = include_str!("../tests/standin/standin.h");

fn c_type(rust: &str) -> String {
    match rust {
        // The header may use any pointer type for a handler, a text buffer and an enum.
        "*mut c_void" | "*mut c_char" | "*mut c_int" => "void *".into(),
        "Code" => "gni_return_t".into(),
        "Entry" => "gni_cq_entry_t".into(),
        "Descriptor" => "gni_post_descriptor_t".into(),
        "u8" | "u32" | "u64" => format!("uint{}_t", &rust[1..]),
        _ => match rust.strip_prefix("*mut ") {
            Some(target) => c_type(target) + " *",
            None => format!("gni_{}_handle_t", rust.to_lowercase()),
        },
    }
}

fn claims() -> Vec<String> {
    let descriptor = "gni_post_descriptor_t";
    let mut claims = vec![
        format!("sizeof({descriptor}) <= {}", size_of::<Descriptor>()),
        format!("_Alignof({descriptor}) <= {}", align_of::<Descriptor>()),
        "sizeof(gni_cq_entry_t) == 8 && sizeof(gni_return_t) == 4".into(),
        "sizeof(gni_mem_handle_t) == 16 && sizeof(gni_ep_handle_t) == 8".into(),
    ];
    for (name, offset, size) in FIELDS {
        let name = name.trim_start_matches("r#");
        claims.push(format!("offsetof({descriptor}, {name}) == {offset}"));
        claims.push(format!("sizeof((({descriptor} *)0)->{name}) == {size}"));
    }
    claims.extend(CONSTANTS.iter().map(|(name, value)| format!("GNI_{name} == {value}")));
    claims
        .extend(CODE_NAMES.iter().zip(0..).map(|(name, code)| format!("GNI_RC_{name} == {code}")));
    for (name, arguments, result) in FUNCTIONS {
        let arguments: Vec<_> = arguments.iter().map(|a| format!("({})1", c_type(a))).collect();
        let call = format!("{name}({})", arguments.join(", "));
        claims.push(format!("sizeof({call}) == sizeof({})", c_type(result)));
    }
    claims
}

/// The compiler's complaints, which are empty if all is well; `None` without a compiler.
fn complaints(header: &str) -> Option<String> {
    let mut source = format!("#include <stddef.h>\n#include <stdint.h>\n{header}\n");
    for claim in claims() {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    let mut compiler = Command::new("cc")
        .args(["-std=gnu11", "-fsyntax-only", "-Werror", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .inspect_err(|_| photon_testkit::missing("a C compiler"))
        .ok()?;
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    let text = format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    Some(if output.status.success() { String::new() } else { text })
}

#[test]
#[ignore = "needs Cray's header: set GNI_PUB_H to the path of gni_pub.h"]
fn the_declarations_match_crays_header() {
    let path = std::env::var("GNI_PUB_H").expect("GNI_PUB_H names the path of gni_pub.h");
    let complaints = complaints(&format!("#include \"{path}\"")).expect("a C compiler");
    assert!(complaints.is_empty(), "{complaints}");
}

#[test]
fn the_check_accepts_the_standins_header_and_notices_each_kind_of_change() {
    let Some(unchanged) = complaints(STANDIN) else { return };
    assert!(unchanged.is_empty(), "{unchanged}");
    let changes = [
        ("uint16_t cq_mode, dlvr_mode", "uint32_t cq_mode, dlvr_mode", "dlvr_mode) == 42"),
        ("GNI_POST_AMO = 6", "GNI_POST_AMO = 7", "GNI_POST_AMO == 6"),
        ("uint8_t *)", "uint32_t *)", "GNI_GetPtag"),
        ("GNI_EpUnbind(gni_ep_handle_t", "GNI_EpUnbind(gni_ep_handle_t, int", "GNI_EpUnbind"),
    ];
    for (old, new, named) in changes {
        assert!(complaints(&STANDIN.replace(old, new)).unwrap().contains(named), "{named}");
    }
}
