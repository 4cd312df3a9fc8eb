//! `photon info` for people.

use std::io::{Result, Write};

use serde_json::Value;

use super::cards::Card;
use super::{Backend, Facts, Info};

const WIDTH: usize = 100;
const FACT_INDENT: usize = 20;

pub(super) fn write(out: &mut impl Write, info: &Info) -> Result<()> {
    let features = if info.features.is_empty() { "none".into() } else { info.features.join(", ") };
    writeln!(out, "Photon {} (features: {features})\n\nRoutes", info.version)?;
    writeln!(out, "  same host    {}", info.routes.same_host.unwrap_or("none"))?;
    let device = info.routes.device.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let route = format!("{}{device}", info.routes.other_hosts.unwrap_or("none"));
    let route = match info.routes.proxy.as_deref() {
        None => route,
        Some(super::NEIGHBOUR) => format!("through a neighbour; a rank that serves takes {route}"),
        Some(address) => format!("{route}, through the proxy at {address}"),
    };
    writeln!(out, "  other hosts  {route}")?;

    if !info.cards.is_empty() {
        writeln!(out, "\nCards, the best first")?;
    }
    info.cards.iter().try_for_each(|each| card(out, each))?;

    writeln!(out, "\nBackends")?;
    info.backends.iter().try_for_each(|each| backend(out, each))?;

    if !info.attributes.is_empty() {
        writeln!(out, "\nAttributes of a job on this host")?;
    }
    for attribute in &info.attributes {
        let settable = if attribute.settable { " (settable)" } else { "" };
        writeln!(out, "  {:<28} {}{settable}", attribute.name, attribute.value)?;
    }

    writeln!(out, "\nSettings (* is set)")?;
    for setting in &info.settings {
        let (mark, value) = (if setting.set { '*' } else { ' ' }, setting.value.as_deref());
        writeln!(out, "{mark} {:<28} {:<8} {}", setting.name, value.unwrap_or("-"), setting.help)?;
    }

    if !info.warnings.is_empty() {
        writeln!(out)?;
    }
    info.warnings.iter().try_for_each(|warning| writeln!(out, "warning: {warning}"))
}

fn card(out: &mut impl Write, card: &Card) -> Result<()> {
    let Card { name, backend, kind, distance, reason, .. } = card;
    let place = card.place.map_or("-".to_owned(), |place| place.to_string());
    let facts = [
        Some(format!("{kind} through {backend}")),
        card.provider.as_ref().map(|provider| format!("provider {provider}")),
        card.gigabits_per_second.map(|speed| format!("{speed} Gb/s")),
        Some(format!("distance {distance}")),
        card.subnet.as_ref().map(|subnet| format!("subnet {subnet}")),
    ];
    let facts = Vec::from_iter(facts.into_iter().flatten()).join(", ");
    writeln!(out, "{place:>4}  {name:<12} {facts}\n{:19}{reason}", "")
}

fn backend(out: &mut impl Write, backend: &Backend) -> Result<()> {
    match &backend.problem {
        None => writeln!(out, "  {}: available", backend.name)?,
        Some(problem) => writeln!(out, "  {}: unavailable: {problem}", backend.name)?,
    }
    for device in &backend.devices {
        let kind = if device.rdma { " (RDMA)" } else { "" };
        let problem = device.problem.as_ref().map(|problem| format!(": unusable: {problem}"));
        writeln!(out, "    {}{kind}{}", device.name, problem.unwrap_or_default())?;
        facts(out, "capabilities", &device.capabilities)?;
        facts(out, "attributes", &device.attributes)?;
    }
    Ok(())
}

/// Fills lines with `name=value`.
fn facts(out: &mut impl Write, title: &str, facts: &Facts) -> Result<()> {
    let mut line = format!("{:FACT_INDENT$}", format!("      {title}"));
    for (name, value) in facts {
        let fact = match value {
            Value::String(word) if !word.is_empty() && !word.contains(' ') => {
                format!(" {name}={word}")
            }
            value => format!(" {name}={value}"),
        };
        if line.len() > FACT_INDENT && line.len() + fact.len() > WIDTH {
            writeln!(out, "{}", std::mem::replace(&mut line, " ".repeat(FACT_INDENT)))?;
        }
        line += &fact;
    }
    if facts.is_empty() { Ok(()) } else { writeln!(out, "{line}") }
}
