"""Builds and styles each kind of panel that the dashboard uses."""

from collections.abc import Mapping

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard as parts
from grafana_foundation_sdk.builders import prometheus, stat, statetimeline, table, timeseries
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = common.DataSourceRef(type_val="prometheus", uid="${datasource}")
# What is not known is grey, since missing data must never look healthy.
GREY = "#808080"


def _query(expression: str, number: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(chr(ord("A") + number)).expr(expression)


def _labels_now(expression: str) -> prometheus.Dataquery:
    return _query(expression).instant().format(PromQueryFormat.TABLE)


def _fixed(colour: str) -> parts.FieldColor:
    return parts.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(colour)


def _steps(base: str, *steps: tuple[float, str]) -> parts.ThresholdsConfig:
    thresholds = [model.Threshold(color=base), *(model.Threshold(*step) for step in steps)]
    return parts.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds)


def _stat(title: str, description: str, missing: str) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .no_value(missing)
        .height(5)
        .text_mode(common.BigValueTextMode.VALUE)
        .graph_mode(common.BigValueGraphMode.NONE)
        .orientation(common.VizOrientation.HORIZONTAL)
    )


def words(title: str, description: str, expression: str, label: str, missing: str) -> stat.Panel:
    """Show one label of each series in large letters."""
    return (
        _stat(title, description, missing)
        .with_target(_labels_now(expression))
        .reduce_options(options.ReduceDataOptions().values(True).calcs([]).fields(f"/^{label}$/"))
        .thresholds(_steps(GREY))
        .color_mode(common.BigValueColorMode.BACKGROUND_SOLID)
    )


def share(title: str, description: str, expression: str, *steps: tuple[float, str]) -> stat.Panel:
    return (
        _stat(title, description, "no data")
        .with_target(_query(expression).instant())
        .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
        .unit("percentunit")
        .decimals(0)
        .thresholds(_steps("text", *steps))
    )


def listing(title: str, description: str, expression: str, columns: Mapping[str, str]) -> table.Panel:
    """`columns` gives the heading of each label that is shown, in their order."""
    order = {"indexByName": {label: index for index, label in enumerate(columns)}, "renameByName": columns}
    return (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .with_target(_labels_now(expression))
        .with_transformation(
            model.DataTransformerConfig("filterFieldsByName", options={"include": {"names": list(columns)}})
        )
        .with_transformation(model.DataTransformerConfig("organize", options=order))
        .cell_options(common.TableAutoCellOptions())
    )


def bars(title: str, description: str, expression: str, legend: str) -> statetimeline.Panel:
    """Draw a bar for each series, for as long as it exists."""
    return (
        statetimeline.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .with_target(_query(expression).range().legend_format(legend))
        .color_scheme(_fixed("orange"))
        .show_value(common.VisibilityMode.NEVER)
        .legend(options.VizLegendOptions().show_legend(False))
    )


def graph(title: str, description: str, unit: str, lines: Mapping[str, str]) -> timeseries.Panel:
    """`lines` gives the query for each legend."""
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .targets(
            [_query(query, n).range().legend_format(name) for n, (name, query) in enumerate(lines.items())]
        )
        .unit(unit)
        .min(0)
        .height(8)
        .fill_opacity(10)
        .legend(options.VizLegendOptions().show_legend(True))
        .tooltip(
            options.VizTooltipOptions()
            .mode(common.TooltipDisplayMode.MULTI)
            .sort(common.SortOrder.DESCENDING)
        )
    )


def stack(title: str, description: str, lines: Mapping[str, str]) -> timeseries.Panel:
    """Draw shares of time on top of each other."""
    stacking = options.StackingConfig().mode(common.StackingMode.NORMAL)
    return graph(title, description, "percentunit", lines).stacking(stacking).fill_opacity(60)


def ranking(title: str, description: str, unit: str, lines: Mapping[str, str]) -> timeseries.Panel:
    """Draw a graph whose legend has the worst series first. A second query is a dashed baseline."""
    legend = (
        options.VizLegendOptions()
        .show_legend(True)
        .display_mode(common.LegendDisplayMode.TABLE)
        .placement(common.LegendPlacement.RIGHT)
        .calcs(["mean", "max"])
        .sort_by("Mean")
        .sort_desc(True)
    )
    dashed = {"color": _fixed(GREY).build(), "custom.lineStyle": {"fill": "dash"}, "custom.fillOpacity": 0}
    panel = graph(title, description, unit, lines).legend(legend).height(9)
    return panel.override_by_query("B", properties(dashed)) if len(lines) > 1 else panel


def properties(values: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(name, value) for name, value in values.items()]


def texts(by_value: Mapping[str, str]) -> list[model.ValueMapping]:
    return [model.ValueMap({value: model.ValueMappingResult(text) for value, text in by_value.items()})]


def colours(by_value: Mapping[str, str]) -> list[model.ValueMapping]:
    return [model.ValueMap({value: model.ValueMappingResult(color=c) for value, c in by_value.items()})]


def rewording(pattern: str, text: str, colour: str) -> model.ValueMapping:
    return model.RegexMap(model.DashboardRegexMapOptions(pattern, model.ValueMappingResult(text, colour)))
