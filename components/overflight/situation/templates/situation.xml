<?xml version="1.0" encoding="UTF-8"?>
<kml xmlns="http://www.opengis.net/kml/2.2"><Document>
<name>{{ title | printable | replace("<", "&lt;") }}</name>
{%- for style, colour in colours.items() %}
{%- set bgr_colour = colour[5:7] ~ colour[3:5] ~ colour[1:3] %}
<Style id="{{ style | replace(" ", "-") }}">
<LineStyle><color>ff{{ bgr_colour }}</color><width>3</width></LineStyle><PolyStyle><color>99{{ bgr_colour }}</color></PolyStyle>
</Style>
{%- endfor %}
{%- for basemap in basemaps %}
<GroundOverlay><name>Orthophoto</name><Icon><href>orthophoto-{{ loop.index0 }}.png</href></Icon><LatLonBox>
<north>{{ basemap.bounds[3] }}</north><south>{{ basemap.bounds[1] }}</south><east>{{ basemap.bounds[2] }}</east><west>{{ basemap.bounds[0] }}</west>
</LatLonBox></GroundOverlay>
{%- endfor %}
{%- for group_name, placemarks in placemark_groups.items() %}
<Folder><name>{{ group_name }}</name>
{%- for placemark in placemarks %}
{#- Viewers read names and values as HTML, so the user's text is escaped for that as well as for XML. #}
<Placemark><name>{{ placemark.name | printable | replace("<", "&lt;") }}</name><styleUrl>#{{ placemark.style | replace(" ", "-") }}</styleUrl><ExtendedData>
{%- for key, value in placemark.fields.items() if value is not none and value == value -%}
<Data name="{{ key | printable | replace("<", "&lt;") }}"><value>{{ value | printable | replace("<", "&lt;") }}</value></Data>
{%- endfor -%}
</ExtendedData><MultiGeometry>
{%- for rings in placemark.polygons -%}
<Polygon>{% for ring in rings %}{% set boundary = "outer" if loop.first else "inner" %}<{{ boundary }}BoundaryIs><LinearRing><coordinates>{{ ring }}</coordinates></LinearRing></{{ boundary }}BoundaryIs>{% endfor %}</Polygon>
{%- endfor -%}
{%- for line in placemark.lines %}<LineString><tessellate>1</tessellate><coordinates>{{ line }}</coordinates></LineString>{% endfor -%}
{%- for point in placemark.points %}<Point><coordinates>{{ point }}</coordinates></Point>{% endfor -%}
</MultiGeometry></Placemark>
{%- endfor %}
</Folder>
{%- endfor %}
</Document></kml>
