//! Has the C compiler compare our declarations with the installed headers.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use super::abi;
use crate::names;

#[test]
fn our_declarations_match_the_installed_headers() {
    if !Path::new("/usr/include/dat2/udat.h").exists() {
        assert!(std::env::var_os("CI").is_none(), "libdapl-dev is not installed");
        return eprintln!("skipped: libdapl-dev is not installed");
    }
    let mut facts = abi::layouts();
    facts.extend(abi::CONSTANTS.iter().map(|&(c, value)| (c.to_owned(), value as usize)));
    facts.extend(names::numbered().map(|(c, value)| (c, value as usize)));
    facts.push(("DAT_IA_FIELD_ALL".into(), abi::ALL_ADAPTER_FIELDS as usize));

    let mut source = "#define DAT_EXTENSIONS 1\n#include <stddef.h>\n#include <netinet/in.h>\n#include <dat2/udat.h>\n\
                      #include <dat2/dat_ib_extensions.h>\n"
        .to_owned();
    source.extend(
        facts.iter().map(|(c, value)| format!("_Static_assert(({c}) == {value}, \"{c}\");\n")),
    );
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "the compiler's errors name the differences");
}
