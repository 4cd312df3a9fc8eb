//! Has the C compiler compare our declarations with the installed headers.

use photon_testkit::headers;

use super::abi;
use crate::names;

#[test]
fn our_declarations_match_the_installed_headers() {
    let prelude = "#define DAT_EXTENSIONS 1\n#include <netinet/in.h>\n#include <dat2/udat.h>\n\
                   #include <dat2/dat_ib_extensions.h>\n#include <infiniband/verbs.h>";
    if !headers::are_installed("libdapl-dev", prelude, &[]) {
        return;
    }
    let mut facts = abi::layouts();
    facts.extend(abi::CONSTANTS.iter().map(|&(c, value)| (c.to_owned(), value as usize)));
    facts.extend(names::numbered().map(|(c, value)| (c, value as usize)));
    facts.push(("DAT_IA_FIELD_ALL".into(), abi::ALL_ADAPTER_FIELDS as usize));
    let claims: Vec<_> = facts.iter().map(|(c, value)| format!("({c}) == {value}")).collect();
    headers::check(prelude, &[], &claims).unwrap_or_else(|complaints| panic!("{complaints}"));
}
