//! The parts of the headers that come from the table.

use crate::routine::{Routine, Row};

pub fn fill(template: &str, rows: &[Row]) -> String {
    let generics = || rows.iter().filter_map(|row| Some((row.generic.as_deref()?, row)));
    let all = || rows.iter().flat_map(Row::routines);
    let prototypes =
        |prefix| all().map(|it| prototype(&it, &format!("{prefix}{}", it.name)) + ";\n").collect();
    let parts: [(_, String); 5] = [
        ("@VERSION@", env!("CARGO_PKG_VERSION").into()),
        ("@PROTOTYPES@\n", prototypes("")),
        ("@TWINS@\n", prototypes("p")),
        ("@GENERICS@\n", generics().map(|(name, row)| generic(name, row)).collect()),
        ("@OVERLOADS@\n", rows.iter().map(|row| overloads(row, rows)).collect()),
    ];
    parts.iter().fold(template.into(), |text, (mark, part)| text.replace(mark, part))
}

fn declare(kind: &str, name: &str) -> String {
    format!("{kind}{}{name}", if kind.ends_with('*') { "" } else { " " })
}

/// Its parameters have no names, which a program's macros could meet.
fn prototype(routine: &Routine, name: &str) -> String {
    let mut list: Vec<_> =
        routine.parameters.iter().map(|(kind, name)| format!("{kind} /* {name} */")).collect();
    list.extend(routine.is_variadic.then(|| "...".into()));
    let list = if list.is_empty() { "void".into() } else { list.join(", ") };
    let extension =
        if routine.element.c.contains("_Complex") { "PHOTON_SHMEM_EXTENSION " } else { "" };
    format!("{extension}{}({list})", declare(&routine.result, name))
        .replace("TYPE", routine.element.c)
}

/// The first form for each type that the compiler tells apart.
fn distinct(row: &Row, takes_context: bool) -> Vec<Routine> {
    let mut forms: Vec<Routine> = Vec::new();
    for form in row.forms(takes_context) {
        if forms.iter().all(|known| known.element.basic != form.element.basic) {
            forms.push(form);
        }
    }
    forms
}

/// A macro that chooses by the number of arguments, and then by what the first array holds.
fn generic(name: &str, row: &Row) -> String {
    let mut text = String::new();
    let mut choices = Vec::new();
    for forms in [true, false].map(|context| distinct(row, context)) {
        let Some(first) = forms.first() else { continue };
        let Some(array) = first.parameters.iter().position(|(kind, _)| kind.contains("TYPE"))
        else {
            choices.push(first.name.clone());
            continue;
        };
        let helper =
            format!("photon_{name}{}", if first.takes_context { "_in_context" } else { "" });
        let leading = if array == 0 { "array" } else { "first, array" };
        let cases: Vec<_> =
            forms.iter().map(|form| format!("{}: {}", form.element.c, form.name)).collect();
        text += &format!(
            "#define {helper}({leading}, ...) PHOTON_SHMEM_EXTENSION _Generic(*(array), {})({leading}, __VA_ARGS__)\n",
            cases.join(", ")
        );
        choices.push(helper);
    }
    let count = row.forms(false).next().map_or(0, |form| form.parameters.len());
    let choice = match &choices[..] {
        [with, without] => {
            format!("PHOTON_SHMEM_AFTER_{}(__VA_ARGS__, {with}, {without}, ~)", count + 1)
        }
        _ => choices.concat(),
    };
    text + &format!("#define {name}(...) {choice}(__VA_ARGS__)\n")
}

/// For C++: the generic name, and forms for `std::complex` and for the `volatile` words of old programs.
fn overloads(row: &Row, all: &[Row]) -> String {
    let mut text = String::new();
    for routine in row.routines() {
        let mut names = vec![(routine.name.clone(), false)];
        let is_distinct =
            || distinct(row, routine.takes_context).iter().any(|form| form.name == routine.name);
        if let Some(generic) = row.generic.clone().filter(|_| is_distinct()) {
            // A few generic names are those of functions too.
            let kinds = |of: &Routine| {
                of.parameters
                    .iter()
                    .map(|(kind, _)| kind.replace("TYPE", of.element.c))
                    .collect::<Vec<_>>()
            };
            let mut functions = all.iter().filter_map(|row| row.forms(false).next());
            if !functions
                .any(|function| function.name == generic && kinds(&function) == kinds(&routine))
            {
                names.push((generic, true));
            }
        }
        for (name, is_new) in names {
            let (c, waits) = (
                routine.element.c,
                routine.parameters.iter().any(|(_, name)| name == "ivar" || name == "lock"),
            );
            text.extend(is_new.then(|| forward(&routine, &name, c, "")));
            text.extend(waits.then(|| forward(&routine, &name, c, "volatile ")));
            text.extend(
                c.strip_suffix(" _Complex")
                    .map(|part| forward(&routine, &name, &format!("std::complex<{part}>"), "")),
            );
        }
    }
    text
}

fn forward(routine: &Routine, name: &str, element: &str, qualifier: &str) -> String {
    let (mut parameters, mut arguments) = (Vec::new(), Vec::new());
    for (index, (kind, _)) in routine.parameters.iter().enumerate() {
        let (name, qualifier) =
            (format!("photon_{index}"), if index == 0 { qualifier } else { "" });
        let (given, wanted) = (
            qualifier.to_owned() + &kind.replace("TYPE", element),
            kind.replace("TYPE", routine.element.c),
        );
        parameters.push(declare(&given, &name));
        let cast = if qualifier.is_empty() { "reinterpret_cast" } else { "const_cast" };
        arguments.push(if given == wanted { name } else { format!("{cast}<{wanted}>({name})") });
    }
    format!(
        "PHOTON_SHMEM_EXTENSION inline {}({}) {{ return {}({}); }}\n",
        declare(&routine.result.replace("TYPE", element), name),
        parameters.join(", "),
        routine.name,
        arguments.join(", ")
    )
}
