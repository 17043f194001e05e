//! Decides which roles a copied schema needs on the target.
//!
//! A role's grants and policies cannot be created without the role. Its memberships are needed too: without them, a
//! restrictive policy would not apply to all the roles that it limits on the source.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::{SchemaStep, Section};
use crate::text::ident;

#[derive(Debug, Clone, Default, Deserialize)]
pub struct SourceRole {
    pub inherits: bool,
    /// Whether the copied schema names the role, as an owner or in a grant or policy.
    pub is_named: bool,
    pub is_owner: bool,
    /// The role's direct memberships, by the name of the granted role.
    pub member_of: BTreeMap<String, MembershipOptions>,
    /// The role's attributes, such as `SUPERUSER`, and its predefined roles, such as `pg_read_all_data`.
    pub powers: BTreeSet<String>,
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
pub struct MembershipOptions {
    pub admin: bool,
    pub inherit: bool,
    pub set: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct TargetRole {
    pub powers: BTreeSet<String>,
    /// Whether this is pgbraid's role, or a member of that role.
    pub has_our_privileges: bool,
    /// Whether pgbraid's role may grant this role to others.
    pub is_grantable: bool,
}

/// The target's roles, as pgbraid's role sees them.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct TargetRoles {
    /// The name of pgbraid's role.
    pub own: String,
    pub is_superuser: bool,
    pub may_create: bool,
    /// Whether `GRANT` takes the options `INHERIT` and `SET`.
    pub has_options: bool,
    pub roles: BTreeMap<String, TargetRole>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct RolePlan {
    pub created: BTreeSet<String>,
    /// The statements that create the roles in `created`, with their memberships.
    pub statements: Vec<String>,
    /// Whether pgbraid's role may run `statements`.
    pub is_allowed: bool,
    /// Memberships in roles with powers on the target. They are granted only if the user confirms them.
    pub withheld: Vec<SchemaStep>,
    /// The roles that have powers on the target which they lack on the source.
    stronger: BTreeSet<String>,
}

impl RolePlan {
    /// Makes the steps that would widen access wait for the user, and adds one for each withheld membership.
    pub fn withhold(&self, steps: &mut Vec<SchemaStep>) {
        for step in steps.iter_mut() {
            let acts_as_owner = step.lends_privileges || step.object.starts_with("rule ");
            if acts_as_owner && self.stronger.contains(&step.owner) {
                let cause = format!(
                    "it acts as {}, who has more privileges on the target than on the source",
                    ident(&step.owner)
                );
                (step.left_out, step.is_trusted) = (Some(cause), false);
            }
        }
        for step in &self.withheld {
            steps.push(SchemaStep { id: steps.len() as u32 + 1, ..step.clone() });
        }
    }
}

/// Plans the missing roles. An existing role is not changed, except to make it a member of a new one.
pub fn plan_roles(source: &BTreeMap<String, SourceRole>, target: &TargetRoles) -> RolePlan {
    let exists = |name: &str| target.roles.contains_key(name);
    // A role whose name starts with `pg_` cannot be created: the prefix is reserved for the server's own roles.
    let is_missing = |name: &str| !exists(name) && !name.starts_with("pg_");
    // The missing roles that the roles in `start` are members of, directly or through other missing roles.
    let missing_above = |start: Vec<&String>| {
        let (mut found, mut open) = (BTreeSet::new(), start.into_iter().cloned().collect::<Vec<_>>());
        while let Some(name) = open.pop() {
            let parents = source.get(&name).into_iter().flat_map(|role| role.member_of.keys());
            open.extend(parents.filter(|it| is_missing(it) && found.insert((*it).clone())).cloned());
        }
        found
    };
    let named = || source.iter().filter(|(_, role)| role.is_named).map(|(name, _)| name);
    let leads_to_named = |name: &&String| {
        let mut roles = missing_above(vec![*name]).into_iter().chain([(*name).clone()]);
        roles.any(|it| source[&it].member_of.keys().any(|parent| source[parent].is_named))
    };
    let above_existing = missing_above(source.keys().filter(|name| exists(name)).collect());
    let needed: Vec<&String> =
        named().filter(|name| is_missing(name)).chain(above_existing.iter().filter(leads_to_named)).collect();
    let mut created = missing_above(needed.clone());
    created.extend(needed.into_iter().cloned());

    let mut plan = RolePlan { is_allowed: target.may_create || created.is_empty(), ..RolePlan::default() };
    // Unless it is a superuser, pgbraid's role must be a member of a new owner to give objects to it.
    let is_assumed = |name: &String| !target.is_superuser && created.contains(name) && source[name].is_owner;
    for name in &created {
        let inherits = if source[name].inherits { "" } else { " NOINHERIT" };
        plan.statements.push(format!("CREATE ROLE {} NOLOGIN{inherits};", ident(name)));
        plan.statements
            .extend(is_assumed(name).then(|| format!("GRANT {} TO {};", ident(name), ident(&target.own))));
    }
    let will_exist = |name: &String| exists(name) || created.contains(name);
    for (member, role) in source.iter().filter(|(name, _)| will_exist(name)) {
        for (group, &options) in role.member_of.iter().filter(|(name, _)| will_exist(name)) {
            let is_own = *member == target.own;
            let is_new = created.contains(member) || created.contains(group);
            // Before PostgreSQL 16, every member may become the role, and inherits as its own attribute says.
            let would_widen = !target.has_options && (!options.set || (role.inherits && !options.inherit));
            if !is_new || (is_own && is_assumed(group)) || would_widen {
                continue;
            }
            let options = MembershipOptions { admin: options.admin && !is_own, ..options };
            let sql = grant(group, member, options, role.inherits, target.has_options);
            match target.roles.get(group) {
                Some(group_there) if group_there.has_our_privileges || !group_there.powers.is_empty() => {
                    plan.withheld.push(SchemaStep {
                        section: Section::Rest,
                        object: format!("membership of {member} in {group}"),
                        sql,
                        optional: true,
                        left_out: Some("that role has privileges beyond the copied schema".into()),
                        is_trusted: false,
                        ..SchemaStep::default()
                    });
                }
                group_there => {
                    plan.is_allowed &= group_there.is_none_or(|it| it.is_grantable);
                    plan.statements.push(sql);
                }
            }
        }
    }
    let is_stronger = |(name, role): &(&String, &SourceRole)| {
        !role.powers.contains("SUPERUSER")
            && target.roles.get(*name).is_some_and(|there| !there.powers.is_subset(&role.powers))
    };
    let stronger = source.iter().filter(is_stronger).map(|(name, _)| name.clone()).collect();
    RolePlan { created, stronger, ..plan }
}

fn grant(
    group: &str,
    member: &str,
    options: MembershipOptions,
    member_inherits: bool,
    has_options: bool,
) -> String {
    let MembershipOptions { admin, inherit, set } = options;
    let options = match has_options {
        true if admin || !inherit || !set || !member_inherits => {
            format!(" WITH ADMIN {admin}, INHERIT {inherit}, SET {set}")
        }
        false if admin => " WITH ADMIN OPTION".into(),
        _ => String::new(),
    };
    format!("GRANT {} TO {}{options};", ident(group), ident(member))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(memberships: &[(&str, &str)], named: &[&str], existing: &[&str]) -> RolePlan {
        let mut source: BTreeMap<String, SourceRole> = BTreeMap::new();
        for &(member, group) in memberships {
            source.entry(group.into()).or_default();
            let options = MembershipOptions { admin: false, inherit: true, set: true };
            source.entry(member.into()).or_default().member_of.insert(group.into(), options);
        }
        named.iter().for_each(|&name| source.entry(name.into()).or_default().is_named = true);
        let mut target = TargetRoles { is_superuser: true, may_create: true, ..TargetRoles::default() };
        for &name in existing {
            let role = target.roles.entry(name.into()).or_default();
            (role.has_our_privileges, role.is_grantable) = (name == "postgres", true);
        }
        plan_roles(&source, &target)
    }

    #[test]
    fn a_policy_still_reaches_a_role_through_missing_ones() {
        let memberships =
            [("clerk", "team"), ("team", "limited"), ("stranger", "limited"), ("clerk", "club")];
        let plan = plan(&memberships, &["limited"], &["clerk"]);
        assert_eq!(Vec::from_iter(&plan.created), ["limited", "team"]);
        assert_eq!(plan.statements[2..], [r#"GRANT "team" TO "clerk";"#, r#"GRANT "limited" TO "team";"#]);
    }

    #[test]
    fn nobody_becomes_a_superuser_through_a_new_role() {
        let plan = plan(&[("clerk", "app"), ("app", "postgres")], &["app"], &["clerk", "postgres"]);
        let withheld: Vec<_> = plan.withheld.iter().map(|step| (&*step.object, &*step.sql)).collect();
        assert_eq!(withheld, [("membership of app in postgres", r#"GRANT "postgres" TO "app";"#)]);
        assert!(plan.statements.iter().all(|sql| !sql.contains("postgres")));
    }
}
