//! Compares the declarations in `sys` with a C header, by having a C compiler check them.

use photon_testkit::headers;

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

fn check(header: &str) -> Result<(), String> {
    headers::check(header, &["-std=gnu11", "-Werror"], &claims())
}

#[test]
#[ignore = "needs Cray's header: set GNI_PUB_H to the path of gni_pub.h"]
fn the_declarations_match_crays_header() {
    let path = std::env::var("GNI_PUB_H").expect("GNI_PUB_H names the path of gni_pub.h");
    check(&format!("#include \"{path}\"")).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
fn the_check_accepts_the_standins_header_and_notices_each_kind_of_change() {
    if !headers::are_installed("a C compiler", "", &[]) {
        return;
    }
    assert_eq!(check(STANDIN), Ok(()));
    let changes = [
        ("uint16_t cq_mode, dlvr_mode", "uint32_t cq_mode, dlvr_mode", "dlvr_mode) == 42"),
        ("GNI_POST_AMO = 6", "GNI_POST_AMO = 7", "GNI_POST_AMO == 6"),
        ("uint8_t *)", "uint32_t *)", "GNI_GetPtag"),
        ("GNI_EpUnbind(gni_ep_handle_t", "GNI_EpUnbind(gni_ep_handle_t, int", "GNI_EpUnbind"),
    ];
    for (old, new, named) in changes {
        assert!(check(&STANDIN.replace(old, new)).unwrap_err().contains(named), "{named}");
    }
}
