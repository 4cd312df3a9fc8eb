//! Has the C compiler compare our declarations of a library with its installed headers.

use std::io::Write;
use std::process::{Command, Stdio};

/// Compiles `prelude` with `flags`, and asserts each of the constant expressions in `claims`. The
/// error is the compiler's complaints.
pub fn check(prelude: &str, flags: &[&str], claims: &[String]) -> Result<(), String> {
    let mut source = format!("#include <stddef.h>\n#include <stdint.h>\n{prelude}\n");
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, {claim:?});\n")));
    let mut compiler = Command::new("cc")
        .args(flags)
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot run cc: {error}"))?;
    // A compiler that gives up early closes the pipe, and says why below.
    let _ = compiler.stdin.take().expect("a pipe").write_all(source.as_bytes());
    let output = compiler.wait_with_output().expect("the compiler's output");
    if output.status.success() {
        return Ok(());
    }
    Err(format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr)))
}

/// Whether `prelude` compiles. If not, the test is reported as [missing](crate::missing) `package`.
#[track_caller]
pub fn are_installed(package: &str, prelude: &str, flags: &[&str]) -> bool {
    let Err(why) = check(prelude, flags, &[]) else { return true };
    crate::missing(&format!("{package} ({})", why.lines().next().unwrap_or_default()));
    false
}
