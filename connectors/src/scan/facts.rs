//! Asks the catalogs and the server's planner about a scan.

use datafusion::common::Result;
use serde_json::Value;

use super::planner::Request;
use super::ranges::is_key;
use super::split::{Facts, Key, Local, Storage, shares_snapshots};
use crate::connect::{Server, Transaction};
use crate::source::Relation;
use crate::sql::quote_text;
use crate::types::Column;

/// How closely an index must follow the heap for its ranges to read separate pages.
const MIN_CORRELATION: f64 = 0.9;
/// Sizing a Greenplum table is a round trip to every segment.
const MAX_TABLES_SIZED: usize = 16;
/// A tuple's header and line pointer.
const ROW_OVERHEAD_BYTES: u64 = 28;

/// What the server expects a query to return.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Estimate {
    pub(super) rows: u64,
    pub(crate) row_bytes: u64,
}

impl Estimate {
    pub(crate) fn bytes(&self) -> u64 {
        self.rows.saturating_mul(self.row_bytes)
    }
}

pub(super) async fn gather(transaction: &Transaction, request: &Request) -> Result<(Facts, Estimate)> {
    let server = &request.source.database.server;
    let plan = ServerPlan::explain(transaction, &request.select(None)).await?;
    let mut estimate = plan.estimate();
    if request.columns.iter().any(Column::is_unbounded) {
        estimate.row_bytes += out_of_line_row_bytes(transaction, &plan).await?;
    }
    let mut facts = Facts {
        version: server.version,
        shares_snapshots: shares_snapshots(server.is_greenplum, server.version, &server.banner),
        is_selective: !request.filters.is_empty() && plan.is_selective(),
        result_bytes: estimate.bytes(),
        ..Facts::default()
    };
    if let Some(relation) = request.source.relation() {
        facts.storage = storage(transaction, server, relation).await?;
        if matches!(facts.storage, Storage::Local(_)) {
            facts.key = key(transaction, request, relation).await?;
        }
    }
    Ok((facts, estimate))
}

/// The output of `EXPLAIN`, which works on anything, and needs no more rights than reading it.
pub(super) struct ServerPlan(Value);

impl ServerPlan {
    pub(super) async fn explain(transaction: &Transaction, select: &str) -> Result<Self> {
        let sql = format!("EXPLAIN (VERBOSE, FORMAT JSON) {select}");
        let json: String = transaction.row(&sql).await?.get(0)?;
        // An estimate is no reason to fail, as on a plan nested too deeply for the parser.
        let mut plans: Value = serde_json::from_str(&json).unwrap_or_default();
        let root = plans.pointer_mut("/0/Plan").map(Value::take);
        Ok(Self(root.unwrap_or_default()))
    }

    pub(super) fn estimate(&self) -> Estimate {
        let number = |name: &str| self.0[name].as_f64().unwrap_or(0.0) as u64;
        Estimate { rows: number("Plan Rows"), row_bytes: number("Plan Width") }
    }

    fn nodes(&self) -> impl Iterator<Item = &Value> {
        let mut pending = vec![&self.0];
        std::iter::from_fn(move || {
            let node = pending.pop()?;
            pending.extend(node["Plans"].as_array().into_iter().flatten());
            Some(node)
        })
    }

    fn is_selective(&self) -> bool {
        let has = |word: &str| {
            let mut kinds = self.nodes().filter_map(|node| node["Node Type"].as_str());
            kinds.any(|kind| kind.contains(word))
        };
        (has("Index") && !has("Seq Scan")) || self.0["Senders"] == 1
    }
}

/// The server's widths count a value that is stored out of line as the 18 bytes of its pointer.
async fn out_of_line_row_bytes(transaction: &Transaction, plan: &ServerPlan) -> Result<u64> {
    let tables: Vec<_> = (plan.nodes())
        .filter_map(|node| Some((node["Schema"].as_str()?, node["Relation Name"].as_str()?)))
        .map(|(schema, name)| format!("({}, {})", quote_text(schema), quote_text(name)))
        .take(MAX_TABLES_SIZED)
        .collect();
    if tables.is_empty() {
        return Ok(0);
    }
    let stored_row_bytes = plan.estimate().row_bytes + ROW_OVERHEAD_BYTES;
    let sql = format!(
        "SELECT pg_relation_size(reltoastrelid), reltuples, pg_relation_size(c.oid)
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE reltoastrelid <> 0 AND (nspname, relname) IN ({})",
        tables.join(", ")
    );
    let rows = transaction.rows(&sql).await?;
    let row_bytes = rows.iter().filter_map(|row| {
        let (outside, counted): (u64, f64) = (row.optional(0)?, row.optional(1)?);
        let rows = match counted as u64 {
            0 => row.optional::<u64>(2)? / stored_row_bytes,
            rows => rows,
        };
        outside.checked_div(rows)
    });
    Ok(row_bytes.max().unwrap_or(0))
}

pub(super) async fn storage(transaction: &Transaction, server: &Server, relation: &Relation) -> Result<Storage> {
    if server.is_greenplum {
        return distribution(transaction, server, relation).await;
    }
    let (tree, oid) = (relation.tree_sql(), relation.oid_sql());
    let (is_heap, has_policies) = match server.version {
        140_000.. => ("relkind = 'p' OR relam = (SELECT oid FROM pg_am WHERE amname = 'heap')", "relrowsecurity"),
        // Both matter only to page ranges.
        _ => ("false", "false"),
    };
    let sql = format!(
        "{tree} SELECT bool_and(relkind IN ('r', 'p', 'm')),
             sum(pg_relation_size(oid) + coalesce(pg_relation_size(nullif(reltoastrelid, 0)), 0)),
             max(pg_relation_size(oid)) / current_setting('block_size')::int,
             count(*) FILTER (WHERE relkind <> 'p'),
             bool_and({is_heap}) AND has_table_privilege({oid}, 'SELECT'),
             bool_or({has_policies})
         FROM pg_class WHERE oid IN (SELECT oid FROM tree)"
    );
    let row = transaction.row(&sql).await?;
    if !row.is_true(0) {
        return Ok(Storage::Opaque);
    }
    Ok(Storage::Local(Local {
        bytes: row.get(1)?,
        pages: row.get(2)?,
        heaps: row.get(3)?,
        has_readable_ctid: row.is_true(4),
        has_row_policies: row.is_true(5),
    }))
}

async fn distribution(transaction: &Transaction, server: &Server, relation: &Relation) -> Result<Storage> {
    let (tree, oid) = (relation.tree_sql(), relation.oid_sql());
    // From Greenplum 7 on, external tables are foreign tables.
    let is_external = match server.version {
        120_000.. => "false",
        _ => "relstorage = 'x'",
    };
    let sql = format!(
        "{tree} SELECT
             bool_and(relkind IN ('r', 'p', 'm') AND NOT {is_external})
                 AND has_table_privilege({oid}, 'SELECT'),
             bool_and(coalesce(policytype = 'p', false)), max(numsegments)
         FROM tree JOIN pg_class c ON c.oid = tree.oid
             LEFT JOIN gp_distribution_policy ON localoid = c.oid"
    );
    let row = transaction.row(&sql).await?;
    Ok(match (row.is_true(0), row.is_true(1)) {
        (false, _) => Storage::Opaque,
        (true, false) => Storage::Undistributed,
        (true, true) => Storage::Distributed(row.get(2)?),
    })
}

/// The leading column of the table's range partitions, or of an index in the heap's order.
async fn key(transaction: &Transaction, request: &Request, relation: &Relation) -> Result<Option<Key>> {
    let source = &request.source;
    let oid = relation.oid_sql();
    let is_partition_key = match source.database.server.version {
        100_000.. => {
            "EXISTS (SELECT 1 FROM pg_partitioned_table
                     WHERE partrelid = attrelid AND partstrat = 'r' AND partattrs[0] = attnum)"
        }
        _ => "false",
    };
    let (schema, name) = (quote_text(&relation.schema), quote_text(&relation.name));
    let sql = format!(
        "SELECT attname FROM pg_attribute a
         WHERE attrelid = {oid} AND has_column_privilege(attrelid, attnum, 'SELECT')
             AND ({is_partition_key} OR (
                 EXISTS (SELECT 1 FROM pg_index JOIN pg_class c ON c.oid = indexrelid
                         WHERE indrelid = attrelid AND indkey[0] = attnum AND indisvalid
                             AND indpred IS NULL
                             AND relam = (SELECT oid FROM pg_am WHERE amname = 'btree'))
                 AND EXISTS (SELECT 1 FROM pg_stats s
                             WHERE schemaname = {schema} AND tablename = {name}
                                 AND s.attname = a.attname
                                 AND abs(correlation) >= {MIN_CORRELATION})))
         ORDER BY attnum"
    );
    let mut keys = Vec::new();
    for row in transaction.rows(&sql).await? {
        let name: String = row.get(0)?;
        let is_it = |column: &Column| column.name == name && is_key(column);
        let mut mentioned = request.filters.iter().flat_map(|f| f.column_refs());
        keys.extend(
            source
                .columns
                .iter()
                .position(is_it)
                .map(|column| Key { column, is_filtered: mentioned.any(|mentioned| mentioned.name == name) }),
        );
    }
    Ok(keys.into_iter().min_by_key(|key| !key.is_filtered))
}

/// Whether `LOCK TABLE` accepts the relation, from this user.
pub(super) async fn is_lockable(transaction: &Transaction, relation: &Relation) -> Result<bool> {
    let sql = format!(
        "SELECT relkind IN ('r', 'p') AND has_table_privilege(oid, 'SELECT')
         FROM pg_class WHERE oid = {}",
        relation.oid_sql()
    );
    Ok(transaction.row(&sql).await?.is_true(0))
}
