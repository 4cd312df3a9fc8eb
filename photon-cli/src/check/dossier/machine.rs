//! What a report says of one host.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

/// The variables of libraries that bear on the network. Some hold a job's key, so only their names are given.
const FAMILIES: [&str; 8] =
    ["FI_", "PSM2_", "PSM3_", "MLX5_", "RDMAV_", "IBV_", "DAPL_", "SLINGSHOT_"];
/// Those of them whose values are given too.
const HARMLESS: [&str; 5] =
    ["FI_PROVIDER", "FI_MR_CACHE_MONITOR", "FI_TCP_IFACE", "FI_NET_IFACE", "FI_SOCKETS_IFACE"];

pub(super) fn describe() -> Value {
    let system = rustix::system::uname();
    let variable = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        let name = name.into_string().ok()?;
        let value = HARMLESS.contains(&&*name).then(|| value.to_string_lossy().into_owned());
        FAMILIES.iter().any(|family| name.starts_with(family)).then_some((name, value))
    };
    let devices = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let firmware = |device: std::fs::DirEntry| {
        let version = std::fs::read_to_string(device.path().join("fw_ver")).ok()?;
        Some((device.file_name().into_string().ok()?, version.trim().to_owned()))
    };
    json!({
        "name": system.nodename().to_string_lossy(),
        "kernel": system.release().to_string_lossy(),
        "architecture": system.machine().to_string_lossy(),
        "system": field("/etc/os-release", "PRETTY_NAME"),
        "cpu": field("/proc/cpuinfo", "model name"),
        "locked_memory_limit": getrlimit(Resource::Memlock).current,
        "firmware": Value::from_iter(devices.filter_map(firmware)),
        "variables": Value::from_iter(std::env::vars_os().filter_map(variable)),
        "info": info().unwrap_or_else(|why| json!({ "errors": [why.to_string()] })),
    })
}

/// `photon info`, less what is the same everywhere. It runs apart, since it tries every library, and one may crash.
fn info() -> anyhow::Result<Value> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command
        .args(["info", "--json"])
        .env_remove("PHOTON_TRACE")
        .stdin(Stdio::null())
        .output()?;
    let mut info: serde_json::Map<_, _> = serde_json::from_slice(&output.stdout)
        .map_err(|_| anyhow::anyhow!("photon info ended with {}", output.status))?;
    info.remove("attributes");
    let settings = info.get("settings").and_then(Value::as_array).into_iter().flatten();
    let given = |it: &Value| Some((it["name"].as_str()?.to_owned(), it["value"].clone()));
    let given = Value::from_iter(settings.filter(|it| it["set"] == true).filter_map(given));
    info.insert("settings".to_owned(), given);
    Ok(info.into())
}

/// The CPUs that this rank may run on.
pub(super) fn cpus() -> Option<String> {
    field("/proc/self/status", "Cpus_allowed_list")
}

/// The shared libraries that this process has loaded, by their files' names, which end in their versions.
pub(super) fn libraries() -> BTreeSet<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let names = maps.lines().filter_map(|line| Some(line.rsplit_once('/')?.1));
    names
        .filter(|name| name.starts_with("lib") && name.contains(".so"))
        .map(str::to_owned)
        .collect()
}

/// The value in the first line of `file` that is like `name: value` or `name="value"`.
fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim_matches([':', '=', '"', ' ', '\t']).to_owned())
}
